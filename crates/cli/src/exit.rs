//! Errors that choose the exit status.

use std::fmt;

/// A failure with an exit status other than 1.
#[derive(Debug)]
pub(crate) struct Exit(pub(crate) i32, pub(crate) String);

impl Exit {
    /// A wrong argument or setting, with the status that clap gives one.
    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self(2, message.into())
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.1)
    }
}

impl std::error::Error for Exit {}
