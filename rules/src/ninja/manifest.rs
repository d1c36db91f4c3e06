//! A parsed Ninja file, and how an edge's variables get their values.

use bstr::{BString, ByteSlice};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::edges::{Edge, Edges};

/// In bytes. A response file of 100,000 objects is a sixth of it.
pub(super) const LONGEST_VALUE: usize = 64 << 20;
const MOST_STEPS: usize = 10_000;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Manifest {
    pub edges: Edges,
    pub rules: Vec<Rule>,
    pub scopes: Vec<Scope>,
    pub pools: FxHashMap<BString, usize>,
}

/// A file with all that it includes. `subninja` opens a new one.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Scope {
    pub parent: Option<usize>,
    pub variables: FxHashMap<BString, BString>,
    pub rules: FxHashMap<BString, usize>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Rule {
    pub name: BString,
    /// Each piece is the name of a variable if its flag is set, and text otherwise.
    pub variables: Vec<(BString, Vec<(bool, BString)>)>,
}

impl Manifest {
    pub fn scopes_from(&self, scope: usize) -> impl Iterator<Item = &Scope> {
        std::iter::successors(Some(&self.scopes[scope]), |scope| Some(&self.scopes[scope.parent?]))
    }

    pub fn scope_variable(&self, scope: usize, name: &[u8]) -> &[u8] {
        self.scopes_from(scope).find_map(|scope| scope.variables.get(name.as_bstr())).map_or(b"", |value| value)
    }

    /// The value of a variable for an edge: its own, else its rule's, else its file's.
    pub fn variable(&self, edge: &Edge, name: &str) -> Result<BString, String> {
        // These hold paths, not shell words.
        let quote = !matches!(name, "depfile" | "rspfile" | "dyndep");
        let mut value = Vec::new();
        self.append_variable(edge, name.as_bytes(), quote, 0, &mut 0, &mut value).map(|()| value.into())
    }

    fn append_variable(
        &self,
        edge: &Edge,
        name: &[u8],
        quote: bool,
        depth: usize,
        steps: &mut usize,
        value: &mut Vec<u8>,
    ) -> Result<(), String> {
        let of_rule = edge.rule.map_or(&[][..], |rule| &self.rules[rule].variables);
        if let Some((paths, separator)) = match name {
            b"in" => Some((&edge.inputs, b' ')),
            b"in_newline" => Some((&edge.inputs, b'\n')),
            b"out" => Some((&edge.outputs, b' ')),
            _ => None,
        } {
            for (position, path) in paths.iter().enumerate() {
                value.extend((position > 0).then_some(separator));
                append_path(path, quote, value);
            }
        } else if let Some(own) = edge.own_variable(name) {
            value.extend_from_slice(own);
        } else if let Some((_, pieces)) = of_rule.iter().rfind(|(defined, _)| defined == name) {
            if depth > of_rule.len() {
                return Err(format!("the rule's variable `{}` depends on itself", name.as_bstr()));
            }
            for (is_variable, piece) in pieces {
                // Variables that each name the next twice may come to nothing, and still take for ever.
                *steps += 1;
                if value.len() > LONGEST_VALUE || *steps > MOST_STEPS {
                    return Err(format!("the rule's variable `{}` grows without bounds", name.as_bstr()));
                }
                if *is_variable {
                    self.append_variable(edge, piece, quote, depth + 1, steps, value)?;
                } else {
                    value.extend_from_slice(piece);
                }
            }
        } else {
            value.extend_from_slice(self.scope_variable(edge.scope, name));
        }
        Ok(())
    }
}

/// Quotes exactly as Ninja does, since a response file's reader need not be a shell.
fn append_path(path: &[u8], quote: bool, value: &mut Vec<u8>) {
    if !quote || path.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_+-./".contains(byte)) {
        value.extend_from_slice(path);
    } else {
        value.extend([b"'", path.replace("'", "'\\''").as_slice(), b"'"].concat());
    }
}
