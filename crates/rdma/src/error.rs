//! What can go wrong.

use std::time::Duration;

use shunt_mlx5::BadGeometry;
use shunt_mlx5::cqe::Syndrome;
use shunt_mlx5::devx::DoesNotFit;
use shunt_qp_mgr::PostError;

/// The result of anything in this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Why something failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// rdma-core, the kernel or the firmware refused.
    #[error(transparent)]
    Verbs(#[from] shunt_verbs::Error),
    /// No port fits the selection, or the chosen one cannot do what is asked.
    #[error("{0}")]
    Unsuitable(String),
    /// An argument is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The send queue has no room.
    #[error(transparent)]
    Post(#[from] PostError),
    /// The card reported this for a request. The connection is then unusable.
    #[error("a request failed: {0}")]
    Completion(String),
    /// The device is gone, or has failed for good.
    #[error("the device reported a fatal error")]
    Fatal,
    /// What was awaited did not come in time.
    #[error("gave up waiting for {0} after {1:?}")]
    Timeout(&'static str, Duration),
    /// The peer of a ping broke the protocol, left, or reported an error of its own.
    #[error("the peer {0}")]
    Peer(String),
    /// What arrived is not what was sent.
    #[error("message {0} arrived with a wrong {1}")]
    Corrupt(u64, String),
}

impl From<Syndrome> for Error {
    fn from(syndrome: Syndrome) -> Self {
        Self::Completion(syndrome.to_string())
    }
}

impl From<BadGeometry> for Error {
    fn from(error: BadGeometry) -> Self {
        Self::Unsuitable(error.to_string())
    }
}

impl From<DoesNotFit> for Error {
    fn from(error: DoesNotFit) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// Refuses a `value` that is not from 1 to `most`.
pub(crate) fn within(name: &str, value: u64, most: u64) -> Result<()> {
    if (1..=most).contains(&value) {
        return Ok(());
    }
    Err(Error::Invalid(format!("{name} must be from 1 to {most}, not {value}")))
}
