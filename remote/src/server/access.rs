//! Who may read and write which namespaces.

use base64::prelude::{BASE64_STANDARD, Engine};
use rustc_hash::FxHashMap;
use serde::Deserialize;

use super::error::{ServeError, ServeResult};
use forge_cache::{Key, Namespace};

const SHORTEST_SECRET: usize = 16;

/// The tokens file, in format 1.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tokens {
    #[serde(default)]
    anonymous_read: Vec<Pattern>,
    #[serde(default)]
    token: Vec<Token>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Token {
    secret: Secret,
    #[serde(default)]
    read: Vec<Pattern>,
    /// The namespaces that the token may write. It may read them too.
    #[serde(default)]
    write: Vec<Pattern>,
}

/// The hash of a token's secret. Only hashes are compared, so that no timing tells how much of a guess was right.
#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Secret(Key);

impl TryFrom<String> for Secret {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() < SHORTEST_SECRET || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(format!("a secret is {SHORTEST_SECRET} or more ASCII characters, with no space"));
        }
        Ok(Self(Key::of(&text.as_bytes())))
    }
}

/// A namespace's name, or the start of names followed by `*`.
#[derive(Deserialize)]
#[serde(try_from = "String")]
enum Pattern {
    One(Namespace),
    /// This never matches the trusted namespace, which has to be named in full.
    StartingWith(String),
}

impl TryFrom<String> for Pattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.strip_suffix('*') {
            Some(start) => Namespace::of_instance(&format!("{start}x")).map(|_| Self::StartingWith(start.into())),
            None if text.is_empty() => Err("the empty name is no namespace: write \"trusted\"".into()),
            None => Namespace::of_instance(&text).map(Self::One),
        }
    }
}

fn covers(patterns: &[Pattern], namespace: &Namespace) -> bool {
    patterns.iter().any(|pattern| match pattern {
        Pattern::One(one) => one == namespace,
        Pattern::StartingWith(start) => !namespace.is_trusted() && namespace.name().starts_with(start),
    })
}

/// The server's access control. The default has none: anyone may do anything.
#[derive(Default)]
pub struct Access(Option<Rules>);

struct Rules {
    anonymous_read: Vec<Pattern>,
    /// By the hash of their secret.
    tokens: FxHashMap<Key, Token>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Right {
    Read,
    Write,
}

impl Access {
    pub fn new(tokens: Tokens) -> Result<Self, &'static str> {
        let count = tokens.token.len();
        let by_secret = FxHashMap::from_iter(tokens.token.into_iter().map(|token| (token.secret.0, token)));
        match by_secret.len() {
            0 if tokens.anonymous_read.is_empty() => Err("it has no [[token]]"),
            distinct if distinct < count => Err("two tokens have the same secret"),
            _ => Ok(Self(Some(Rules { anonymous_read: tokens.anonymous_read, tokens: by_secret }))),
        }
    }

    /// Fails unless a request with this `Authorization` header has `right` in `namespace`.
    pub(super) fn check(&self, authorization: Option<&[u8]>, right: Right, namespace: &Namespace) -> ServeResult<()> {
        let Some(Rules { anonymous_read, tokens }) = &self.0 else { return Ok(()) };
        if right == Right::Read && covers(anonymous_read, namespace) {
            return Ok(());
        }
        let header = authorization.ok_or(ServeError::Unauthenticated("the server needs a token"))?;
        let token = secret_in(header).and_then(|secret| tokens.get(&Key::of(&secret.as_slice())));
        let token = token.ok_or(ServeError::Unauthenticated("the server does not know this token"))?;
        if covers(&token.write, namespace) || (right == Right::Read && covers(&token.read, namespace)) {
            return Ok(());
        }
        let verb = if right == Right::Read { "read" } else { "write" };
        Err(ServeError::Denied(format!("this token may not {verb} the namespace `{namespace}`")))
    }

    /// The namespaces in which to look, in order, for a client of `namespace`. The trusted one follows if the client
    /// may read it, so that other tools' pull requests get the main branch's results too.
    pub(super) fn namespaces_to_search(&self, authorization: Option<&[u8]>, namespace: Namespace) -> Vec<Namespace> {
        let is_allowed = self.check(authorization, Right::Read, &Namespace::default()).is_ok();
        if is_allowed && !namespace.is_trusted() { vec![namespace, Namespace::default()] } else { vec![namespace] }
    }
}

/// The secret in an `Authorization` header: a bearer token, or the password of any user.
fn secret_in(header: &[u8]) -> Option<Vec<u8>> {
    let (scheme, value) = std::str::from_utf8(header).ok()?.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => Some(BASE64_STANDARD.decode(value.trim()).ok()?.splitn(2, |&byte| byte == b':').nth(1)?.into()),
        _ => None,
    }
}
