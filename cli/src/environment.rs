//! forge's own environment variables.

/// `None` if the variable is unset or blank, as CI servers leave one that has no value.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
