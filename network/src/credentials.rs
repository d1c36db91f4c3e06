//! How to log in to one server, as a table under `[credentials]` in the user's settings says it.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
#[serde(try_from = "Table")]
pub struct Credentials {
    pub login: Option<Login>,
    other_headers: HeaderMap,
    /// The PEM files that together hold a client certificate and its key. There are none, one or two.
    pub certificate_files: Vec<PathBuf>,
}

/// What goes into the `Authorization` header.
#[derive(Clone)]
pub enum Login {
    Password { username: String, password: String },
    Token(String),
}

/// An untagged enum has one fixed error, where a struct's would quote the secret that it could not read.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "credentials are a `token`, or a `username` and a `password`, with any of `headers`, \
        `client_certificate` and `client_key`"
)]
enum Table {
    Fields {
        token: Option<String>,
        username: Option<String>,
        password: Option<String>,
        #[serde(default)]
        headers: BTreeMap<String, String>,
        client_certificate: Option<PathBuf>,
        client_key: Option<PathBuf>,
    },
}

impl TryFrom<Table> for Credentials {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, Self::Error> {
        let Table::Fields { token, username, password, headers, client_certificate, client_key } = table;
        let mut credentials = match (token, username, password) {
            (None, None, None) => Self::default(),
            (Some(token), None, None) => Self::of(Login::Token(token)),
            (None, Some(username), Some(password)) => Self::of(Login::Password { username, password }),
            _ => return Err("credentials are a `token`, or a `username` and a `password`"),
        };
        for (name, value) in &headers {
            credentials.add_header(name, value)?;
        }
        if client_key.is_some() && client_certificate.is_none() {
            return Err("a `client_key` needs a `client_certificate`");
        }
        credentials.certificate_files = client_certificate.into_iter().chain(client_key).collect();
        credentials.headers()?;
        Ok(credentials)
    }
}

impl Login {
    fn header(&self) -> String {
        match self {
            Self::Password { username, password } => {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
            }
            Self::Token(token) => format!("Bearer {token}"),
        }
    }
}

fn secret_value(text: &str) -> Result<HeaderValue, &'static str> {
    let mut value =
        HeaderValue::from_str(text).map_err(|_| "a token or a header holds a character that cannot be sent")?;
    value.set_sensitive(true);
    Ok(value)
}

impl Credentials {
    pub fn of(login: Login) -> Self {
        Self { login: Some(login), ..Self::default() }
    }

    pub fn add_header(&mut self, name: &str, value: &str) -> Result<(), &'static str> {
        let name = HeaderName::try_from(name).map_err(|_| "the name of a header is letters, digits and `-`")?;
        self.other_headers.insert(name, secret_value(value)?);
        Ok(())
    }

    /// All the headers that a request carries.
    pub fn headers(&self) -> Result<HeaderMap, &'static str> {
        let mut headers = self.other_headers.clone();
        if let Some(login) = &self.login {
            headers.insert(AUTHORIZATION, secret_value(&login.header())?);
        }
        Ok(headers)
    }

    /// The client certificate and its key in PEM, if there is one.
    pub fn certificate(&self) -> io::Result<Option<Vec<u8>>> {
        let parts = self.certificate_files.iter().map(fs_err::read).collect::<io::Result<Vec<_>>>()?;
        Ok(if parts.is_empty() { None } else { Some(parts.join(&b'\n')) })
    }

    /// Names the kinds of login, for a message. It holds no secret.
    pub fn methods(&self) -> String {
        let mut methods = Vec::new();
        match self.login {
            Some(Login::Password { .. }) => methods.push("a user name and password".to_owned()),
            Some(Login::Token(_)) => methods.push("a bearer token".to_owned()),
            None => {}
        }
        methods.extend(self.other_headers.keys().map(|name| format!("the header `{name}`")));
        if !self.certificate_files.is_empty() {
            methods.push("a client certificate".to_owned());
        }
        if methods.is_empty() { "no login".to_owned() } else { methods.join(" and ") }
    }

    /// The texts that must not be shown, should a server repeat them.
    pub fn secrets(&self) -> Vec<String> {
        let mut secrets = Vec::new();
        for value in self.headers().unwrap_or_default().values().flat_map(HeaderValue::to_str) {
            // The secret follows a scheme such as `Bearer`.
            secrets.extend(value.rsplit(' ').next().map(str::to_owned));
        }
        if let Some(Login::Password { password, .. }) = &self.login {
            secrets.push(password.clone());
        }
        secrets.retain(|secret| !secret.is_empty());
        secrets
    }
}
