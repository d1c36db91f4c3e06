//! Where a result was made. It is stored beside the result, and is in no key.

use serde::{Deserialize, Serialize};

/// It is only what the maker said of itself, and so a stranger's text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub host: String,
    pub commit: Option<String>,
    /// Of the CI job.
    pub link: Option<String>,
    /// The identity of the device that it ran on.
    pub card: Option<String>,
}
