//! Amounts of bytes, as users write them.

/// `512M`, `1.5G` or `70GiB`, in powers of 1024.
pub fn parse_size(text: &str) -> Option<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let power = ["", "K", "M", "G", "T"].iter().position(|known| *known == unit.trim_end_matches(['i', 'B']))?;
    let bytes = number.trim().parse::<f64>().ok()? * 1024f64.powi(power as i32);
    (bytes >= 0.0).then_some(bytes as u64)
}
