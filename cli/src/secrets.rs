//! The secrets of a `command`, which come from the environment and are masked in what it prints.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;

use bstr::ByteSlice;
use forge_engine::Problem;

const MASK: &[u8] = b"***";
/// A line of a key is a secret too, but not a lone bracket of some JSON.
const SHORTEST_LINE: usize = 8;

/// Longest first.
pub fn values(names: &[String]) -> Result<Vec<Vec<u8>>, Problem> {
    let mut values = Vec::new();
    for name in names {
        let value = std::env::var_os(name).map(OsStringExt::into_vec).filter(|value| !value.trim().is_empty());
        let value = value.ok_or_else(|| {
            Problem::input(format!("the secret {name} is not set"))
                .hint("pass it to `forge run` as a variable of that name")
        })?;
        values.extend(value.lines().map(|line| line.trim().to_vec()).filter(|line| line.len() >= SHORTEST_LINE));
        values.push(value.trim().to_vec());
    }
    values.sort_by_key(|value| std::cmp::Reverse(value.len()));
    Ok(values)
}

/// Copies as it comes, but for an end that may be the start of a secret.
pub fn copy_masked(mut from: impl Read, mut to: impl Write, secrets: &[Vec<u8>]) -> io::Result<()> {
    let (mut held, mut buffer) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        let length = from.read(&mut buffer)?;
        held.extend_from_slice(&buffer[..length]);
        let (mut rest, mut masked) = (held.as_slice(), Vec::new());
        while let Some((&first, after)) = rest.split_first() {
            if length > 0 && secrets.iter().any(|secret| secret.len() > rest.len() && secret.starts_with(rest)) {
                break;
            }
            let after_a_secret = secrets.iter().find_map(|secret| rest.strip_prefix(secret.as_slice()));
            masked.extend_from_slice(if after_a_secret.is_some() { MASK } else { std::slice::from_ref(&first) });
            rest = after_a_secret.unwrap_or(after);
        }
        held = rest.to_vec();
        to.write_all(&masked).and_then(|()| to.flush())?;
        if length == 0 {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_masked_wherever_the_reads_end() {
        let (text, secrets) = (b"a hunter22 hunter2 hunhunter2 hunt", [b"hunter22".to_vec(), b"hunter2".to_vec()]);
        for cut in 1..text.len() {
            let mut shown = Vec::new();
            copy_masked(text[..cut].chain(&text[cut..]), &mut shown, &secrets).unwrap();
            assert_eq!(shown.as_bstr(), "a *** *** hun*** hunt");
        }
    }
}
