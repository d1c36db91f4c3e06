//! Amounts of bytes, as users write them.

/// Parses a size such as `512M`, `1.5G` or `70GiB`. All units are powers of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == unit.trim_end_matches(['i', 'B']))?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32);
    if bytes >= 0.0 { Some(bytes as u64) } else { None }
}
