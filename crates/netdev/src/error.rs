//! Why a device did not open.

use std::io;

use shunt_sys::Errno;

/// Why a device did not open. The text names the cause and, where there is one, the fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpenError {
    /// A value in the [`Config`](crate::Config) is out of range.
    #[error("{0}")]
    Config(&'static str),
    /// The interface does not exist.
    #[error("no interface has index {0}; `ip link` lists them")]
    NoInterface(u32),
    /// The interface's frames have no Ethernet header, or never leave the host.
    #[error("{0} is not an Ethernet interface; name one that is")]
    NotEthernet(String),
    /// The process lacks a privilege.
    #[error("cannot {step} without {capability}; run as root or grant that capability")]
    Privilege {
        /// What was refused.
        step: &'static str,
        /// What would allow it.
        capability: &'static str,
    },
    /// The interface has no room for another tc program.
    #[error(
        "the interface already has 63 tc ingress programs, the kernel's limit; \
         run fewer processes with rings of their own on it"
    )]
    TooManyPrograms,
    /// The kernel has no way to keep frames from its own protocols.
    #[error(
        "the kernel has neither tcx (Linux 6.6) nor nftables' netdev family with owned tables (Linux 5.13)"
    )]
    NoHook,
    /// `xdp` cannot own the interface's queues.
    #[error("cannot use xdp: {0}")]
    NoXdp(&'static str),
    /// `xdp` cannot pin its buffers.
    #[error("cannot lock the XDP buffers in memory; raise `ulimit -l` or grant CAP_IPC_LOCK")]
    LockedMemory,
    /// A system call failed for another reason.
    #[error("cannot {step}: {errno}")]
    System {
        /// What failed.
        step: &'static str,
        /// How.
        errno: Errno,
    },
}

impl From<OpenError> for io::Error {
    fn from(error: OpenError) -> Self {
        let kind = match error {
            OpenError::Config(_) => io::ErrorKind::InvalidInput,
            OpenError::NoInterface(_) => io::ErrorKind::NotFound,
            OpenError::NotEthernet(_) | OpenError::NoHook | OpenError::NoXdp(_) => {
                io::ErrorKind::Unsupported
            }
            OpenError::Privilege { .. } => io::ErrorKind::PermissionDenied,
            OpenError::LockedMemory => io::ErrorKind::QuotaExceeded,
            OpenError::TooManyPrograms => io::ErrorKind::ResourceBusy,
            OpenError::System { errno, .. } => errno.kind(),
        };
        Self::new(kind, error)
    }
}

/// Names the step of opening that a system call belongs to.
pub(crate) trait Step<T> {
    /// `step` completes "cannot ...".
    fn step(self, step: &'static str) -> Result<T, OpenError>;

    /// For a step that `capability` guards.
    fn privileged_step(self, step: &'static str, capability: &'static str) -> Result<T, OpenError>;
}

impl<T> Step<T> for shunt_sys::Result<T> {
    fn step(self, step: &'static str) -> Result<T, OpenError> {
        self.map_err(|errno| OpenError::System { step, errno })
    }

    fn privileged_step(self, step: &'static str, capability: &'static str) -> Result<T, OpenError> {
        match self {
            Err(Errno::PERM) => Err(OpenError::Privilege { step, capability }),
            other => other.step(step),
        }
    }
}
