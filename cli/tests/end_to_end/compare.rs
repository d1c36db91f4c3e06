//! `forge compare`.
