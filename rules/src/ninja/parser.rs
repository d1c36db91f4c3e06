//! The statements of a Ninja file.

use std::cell::Cell;

use bstr::{BStr, BString, ByteSlice};
use forge_engine::{Blame, Problem};
use rustc_hash::FxHashSet;

use super::edges::Edge;
use super::lexer::{Lexer, Piece, Result, Template};
use super::manifest::{LONGEST_VALUE, Manifest, Rule, Scope};

const DEEPEST_INCLUDE: usize = 64;
const MOST_BYTES: usize = 1 << 30;
/// Small files that each include the next twice must reach the limit too.
const COST_OF_A_FILE: usize = 16 << 10;

pub(super) type Read<'a> = &'a dyn Fn(&[u8]) -> std::result::Result<Option<Vec<u8>>, Problem>;

pub(super) fn parse(file: &[u8], read: Read<'_>) -> std::result::Result<Manifest, Problem> {
    let mut parser = Parser { manifest: Manifest::default(), outputs: FxHashSet::default(), bytes: Cell::new(0), read };
    parser.manifest.scopes.push(Scope::default());
    parser.manifest.pools.insert("console".into(), 1);
    parser.file(file, 0, 0)?;
    Ok(parser.manifest)
}

struct Parser<'a> {
    manifest: Manifest,
    outputs: FxHashSet<BString>,
    /// Of all the files read and values made so far.
    bytes: Cell<usize>,
    read: Read<'a>,
}

impl Parser<'_> {
    fn file(&mut self, name: &[u8], scope: usize, depth: usize) -> std::result::Result<(), Problem> {
        let problem =
            |place: String, message: &str| Problem::new(Blame::Action, format!("{}{place}: {message}", name.as_bstr()));
        if depth > DEEPEST_INCLUDE {
            return Err(problem(String::new(), &format!("files include each other more than {DEEPEST_INCLUDE} deep")));
        }
        let text = (self.read)(name)?.ok_or_else(|| problem(String::new(), "there is no such file"))?;
        self.spend(text.len().max(COST_OF_A_FILE)).map_err(|message| problem(String::new(), &message))?;
        let mut lexer = Lexer::new(&text);
        loop {
            match self.until_include(&mut lexer, scope) {
                Ok(Some((included, scope))) => self.file(&included, scope, depth + 1)?,
                Ok(None) => return Ok(()),
                Err(message) => return Err(problem(format!(":{}", lexer.line()), &message)),
            }
        }
    }

    /// Reads statements up to one that names another file, and gives that file and its scope.
    fn until_include(&mut self, lexer: &mut Lexer<'_>, scope: usize) -> Result<Option<(BString, usize)>> {
        while lexer.next_statement()? {
            match lexer.name()?.as_bytes() {
                b"build" => self.edge(lexer, scope)?,
                b"rule" => self.rule(lexer, scope)?,
                b"pool" => self.pool(lexer, scope)?,
                // Every target is asked for by name.
                b"default" => lexer.paths().and_then(|_| lexer.end_of_line())?,
                keyword @ (b"include" | b"subninja") => {
                    let [path] = &lexer.paths()?[..] else { return Err("expected one path".into()) };
                    lexer.end_of_line()?;
                    let path = self.evaluate(path, scope, None)?;
                    if keyword == b"include" {
                        return Ok(Some((path, scope)));
                    }
                    self.manifest.scopes.push(Scope { parent: Some(scope), ..Scope::default() });
                    return Ok(Some((path, self.manifest.scopes.len() - 1)));
                }
                name => {
                    lexer.expect("=")?;
                    let value = self.evaluate(&lexer.value()?, scope, None)?;
                    self.manifest.scopes[scope].variables.insert(name.into(), value);
                }
            }
        }
        Ok(None)
    }

    fn evaluate(&self, template: &Template<'_>, scope: usize, edge: Option<&Edge>) -> Result<BString> {
        let mut value = Vec::new();
        for piece in template {
            value.extend_from_slice(match *piece {
                Piece::Text(text) => text,
                Piece::Variable(name) => (edge.and_then(|edge| edge.own_variable(name)))
                    .map_or_else(|| self.manifest.scope_variable(scope, name), |own| own.as_slice()),
            });
            if value.len() > LONGEST_VALUE {
                return Err(format!("a value is longer than {} MiB", LONGEST_VALUE >> 20));
            }
        }
        self.spend(value.len()).map(|()| value.into())
    }

    fn spend(&self, bytes: usize) -> Result<()> {
        self.bytes.set(self.bytes.get() + bytes);
        let is_within = self.bytes.get() <= MOST_BYTES;
        is_within.then_some(()).ok_or_else(|| format!("the files come to more than {} MiB, expanded", MOST_BYTES >> 20))
    }

    fn rule(&mut self, lexer: &mut Lexer<'_>, scope: usize) -> Result<()> {
        let name = BString::from(lexer.name()?);
        let own = |piece: &Piece<'_>| match *piece {
            Piece::Text(text) => (false, BString::from(text)),
            Piece::Variable(name) => (true, BString::from(name)),
        };
        let variables: Vec<(BString, _)> =
            block(lexer)?.into_iter().map(|(name, value)| (name.into(), value.iter().map(own).collect())).collect();
        if !variables.iter().any(|(name, _)| name == "command") {
            return Err(format!("the rule `{name}` has no command"));
        }
        if self.manifest.scopes[scope].rules.insert(name.clone(), self.manifest.rules.len()).is_some() {
            return Err(format!("the rule `{name}` is defined twice"));
        }
        self.manifest.rules.push(Rule { name, variables });
        Ok(())
    }

    fn pool(&mut self, lexer: &mut Lexer<'_>, scope: usize) -> Result<()> {
        let name = lexer.name()?;
        let depth = block(lexer)?
            .iter()
            .rfind(|(name, _)| *name == "depth")
            .map(|(_, depth)| self.evaluate(depth, scope, None));
        let depth = depth.transpose()?.and_then(|depth| depth.to_str().ok()?.trim().parse().ok());
        let depth = depth.ok_or_else(|| format!("the pool `{name}` needs a whole number as its depth"))?;
        self.manifest
            .pools
            .insert(name.into(), depth)
            .map_or(Ok(()), |_| Err(format!("the pool `{name}` is defined twice")))
    }

    fn edge(&mut self, lexer: &mut Lexer<'_>, scope: usize) -> Result<()> {
        fn after<'a>(separator: &str, lexer: &mut Lexer<'a>) -> Result<Vec<Template<'a>>> {
            if lexer.accept(separator) { lexer.paths() } else { Ok(Vec::new()) }
        }
        let (outputs, implicit_outputs) = (lexer.paths()?, after("|", lexer)?);
        lexer.expect(":")?;
        let name = lexer.name()?;
        let rule = self.manifest.scopes_from(scope).find_map(|scope| scope.rules.get(name).copied());
        if rule.is_none() && name != "phony" {
            return Err(format!("there is no rule `{name}`"));
        }
        let inputs = [lexer.paths()?, after("|", lexer)?, after("||", lexer)?, after("|@", lexer)?];

        // An edge's variables see the file's but not each other, while its paths see both.
        let variables = block(lexer)?
            .iter()
            .map(|(name, value)| Ok((BString::from(*name), self.evaluate(value, scope, None)?)))
            .collect::<Result<_>>()?;
        let mut edge = Edge { rule, scope, variables, ..Edge::default() };
        let paths = |templates: Vec<Template<'_>>| -> Result<Vec<BString>> {
            templates.iter().map(|path| self.evaluate(path, scope, Some(&edge)).map(canonical)).collect()
        };
        let ([outputs, implicit_outputs], [explicit, implicit, order_only, validations]) =
            ([outputs, implicit_outputs].map(paths), inputs.map(paths));
        (edge.outputs, edge.implicit_outputs, edge.inputs) = (outputs?, implicit_outputs?, explicit?);
        (edge.implicit_inputs, edge.order_only_inputs, edge.validations) = (implicit?, order_only?, validations?);

        if edge.all_outputs().next().is_none()
            || edge.all_outputs().chain(edge.all_inputs()).any(|path| path.is_empty())
        {
            return Err("expected a path".into());
        }
        if let Some(output) = edge.all_outputs().find(|output| self.outputs.contains(*output)) {
            return Err(format!("two edges make `{output}`"));
        }
        self.outputs.extend(edge.all_outputs().cloned());
        self.manifest.edges.push(edge);
        Ok(())
    }
}

/// The end of a statement's first line, and the indented variables under it.
fn block<'a>(lexer: &mut Lexer<'a>) -> Result<Vec<(&'a BStr, Template<'a>)>> {
    lexer.end_of_line()?;
    let mut variables = Vec::new();
    while lexer.is_indented() {
        let name = lexer.name()?;
        lexer.expect("=")?;
        variables.push((name, lexer.value()?));
    }
    Ok(variables)
}

/// Drops `.`, doubled slashes, and each `..` that has a name before it. The result shows in `$in` and `$out`.
fn canonical(path: BString) -> BString {
    let relative = path.strip_prefix(b"/").unwrap_or(&path);
    if path.is_empty() || !relative.split(|byte| *byte == b'/').any(|part| matches!(part, b"" | b"." | b"..")) {
        return path;
    }
    let mut parts: Vec<&[u8]> = Vec::new();
    for part in relative.split_str("/").filter(|part| !matches!(*part, b"" | b".")) {
        if part == b".." && parts.last().is_some_and(|last| *last != b"..") {
            parts.pop();
        } else {
            parts.push(part);
        }
    }
    let canonical = [&path[..path.len() - relative.len()], &parts.join(&b'/')].concat();
    if canonical.is_empty() { ".".into() } else { canonical.into() }
}
