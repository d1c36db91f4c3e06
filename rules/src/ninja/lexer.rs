//! The words of a Ninja file, after `src/lexer.in.cc` in Ninja's source.

use bstr::{BStr, ByteSlice};

pub(super) type Result<T> = std::result::Result<T, String>;

/// Text with variables still to be filled in.
pub(super) type Template<'a> = Vec<Piece<'a>>;

#[derive(Clone, Copy)]
pub(super) enum Piece<'a> {
    Text(&'a [u8]),
    Variable(&'a [u8]),
}

pub(super) struct Lexer<'a> {
    text: &'a [u8],
    position: usize,
}

fn is_in_simple_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-'
}

impl<'a> Lexer<'a> {
    pub fn new(text: &'a [u8]) -> Self {
        Self { text, position: 0 }
    }

    /// Of the last byte read.
    pub fn line(&self) -> usize {
        self.text[..self.position.saturating_sub(1)].find_iter("\n").count() + 1
    }

    fn rest(&self) -> &'a [u8] {
        &self.text[self.position..]
    }

    fn take_while(&mut self, belongs: impl Fn(u8) -> bool) -> &'a [u8] {
        let rest = self.rest();
        let length = rest.iter().position(|&byte| !belongs(byte)).unwrap_or(rest.len());
        self.position += length;
        &rest[..length]
    }

    fn take(&mut self, expected: &str) -> bool {
        let found = self.rest().starts_with(expected.as_bytes());
        self.position += if found { expected.len() } else { 0 };
        found
    }

    fn take_newline(&mut self) -> bool {
        self.take("\n") || self.take("\r\n")
    }

    fn skip_spaces(&mut self) {
        while self.take(" ") || self.take("$\n") || self.take("$\r\n") {}
    }

    /// Reads `token` and the spaces after it, if it is next.
    pub fn accept(&mut self, token: &str) -> bool {
        let is_start_of_longer = token == "|" && matches!(self.rest().get(1), Some(b'|' | b'@'));
        let found = !is_start_of_longer && self.take(token);
        self.skip_spaces();
        found
    }

    pub fn expect(&mut self, token: &str) -> Result<()> {
        if self.accept(token) { Ok(()) } else { Err(format!("expected `{token}`")) }
    }

    pub fn end_of_line(&mut self) -> Result<()> {
        if self.take_newline() || self.rest().is_empty() { Ok(()) } else { Err("expected the end of the line".into()) }
    }

    /// Skips comment lines, and says whether the line after them is indented and not blank.
    pub fn is_indented(&mut self) -> bool {
        loop {
            let indent = self.take_while(|byte| byte == b' ');
            if !self.take("#") {
                return !indent.is_empty() && !matches!(self.rest(), [] | [b'\n', ..] | [b'\r', b'\n', ..]);
            }
            self.take_while(|byte| byte != b'\n');
            self.take_newline();
        }
    }

    /// Goes to the start of the next statement, and says whether there is one.
    pub fn next_statement(&mut self) -> Result<bool> {
        loop {
            if self.is_indented() {
                return Err("unexpected indent".into());
            }
            if !self.take_newline() {
                return Ok(!self.rest().is_empty());
            }
        }
    }

    pub fn name(&mut self) -> Result<&'a BStr> {
        let name = self.take_while(|byte| is_in_simple_name(byte) || byte == b'.');
        self.skip_spaces();
        if name.is_empty() { Err("expected a name".into()) } else { Ok(name.as_bstr()) }
    }

    /// The rest of the line, and its end.
    pub fn value(&mut self) -> Result<Template<'a>> {
        let value = self.template(|byte| matches!(byte, b'\r' | b'\n' | 0))?;
        self.end_of_line().map(|()| value)
    }

    /// Every path up to the next `:`, `|` or end of line.
    pub fn paths(&mut self) -> Result<Vec<Template<'a>>> {
        let mut paths = Vec::new();
        loop {
            let path = self.template(|byte| matches!(byte, b' ' | b':' | b'|' | b'\r' | b'\n' | 0))?;
            self.skip_spaces();
            if path.is_empty() {
                return Ok(paths);
            }
            paths.push(path);
        }
    }

    fn template(&mut self, ends: impl Fn(u8) -> bool) -> Result<Template<'a>> {
        let mut pieces = Vec::new();
        loop {
            let text = self.take_while(|byte| byte != b'$' && !ends(byte));
            pieces.extend((!text.is_empty()).then_some(Piece::Text(text)));
            if !self.take("$") {
                return Ok(pieces);
            }
            pieces.extend(self.escape()?);
        }
    }

    fn escape(&mut self) -> Result<Option<Piece<'a>>> {
        if self.take_newline() {
            self.take_while(|byte| byte == b' ');
            return Ok(None);
        }
        for (written, meant) in [("$", "$"), (" ", " "), (":", ":"), ("^", "\n")] {
            if self.take(written) {
                return Ok(Some(Piece::Text(meant.as_bytes())));
            }
        }
        let braced = self.take("{");
        let name = self.take_while(|byte| is_in_simple_name(byte) || (braced && byte == b'.'));
        if name.is_empty() || (braced && !self.take("}")) {
            return Err("bad $-escape (a literal $ is written $$)".into());
        }
        Ok(Some(Piece::Variable(name)))
    }
}
