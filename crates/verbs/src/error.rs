//! rdma-core's three ways of reporting failure, turned into one that says what to do.

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

use shunt_sys::Errno;

/// The result of a call into rdma-core.
pub type Result<T> = std::result::Result<T, Error>;

/// Why rdma-core could not do something.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A library or one of its functions is missing.
    #[error("{0}; install rdma-core (on Debian, libibverbs1 and ibverbs-providers)")]
    NotInstalled(String),
    /// The kernel has the device, but libibverbs does not offer it.
    #[error(
        "libibverbs does not list {0}; load the ib_uverbs module, install ibverbs-providers and \
         make /dev/infiniband visible"
    )]
    NotListed(String),
    /// A call failed.
    #[error("cannot {action}: {}{}", io::Error::from_raw_os_error(*errno), advice(*errno))]
    Call {
        /// What was being done.
        action: &'static str,
        /// The reason given.
        errno: c_int,
    },
    /// The card's firmware refused a command.
    #[error("the firmware refused {command}: status {status:#04x}, syndrome {syndrome:#010x}")]
    Firmware {
        /// The command's name.
        command: &'static str,
        /// The kind of failure.
        status: u8,
        /// Which check failed, for the vendor's support.
        syndrome: u32,
    },
}

impl Error {
    /// Turns a system call's error number into the failure of `action`.
    pub fn during(action: &'static str) -> impl Fn(Errno) -> Self {
        move |errno| Self::Call { action, errno: errno.raw_os_error() }
    }

    /// Whether asking for less might work.
    pub fn is_about_size(&self) -> bool {
        matches!(self, Self::Call { errno: libc::EINVAL | libc::ENOMEM, .. })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::Call { errno, .. } => io::Error::from_raw_os_error(errno).kind(),
            Error::NotInstalled(_) | Error::NotListed(_) => io::ErrorKind::NotFound,
            Error::Firmware { .. } => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

fn advice(errno: c_int) -> &'static str {
    match errno {
        libc::EPERM => "; run as root, or with CAP_NET_RAW and CAP_IPC_LOCK",
        libc::EACCES => "; give this user access to /dev/infiniband",
        libc::ENOMEM => "; raise the locked-memory limit (ulimit -l) or lower SHUNT_MEMORY",
        libc::EOPNOTSUPP | libc::EPROTONOSUPPORT => "; the card or its driver lacks this feature",
        libc::ETIMEDOUT | libc::ENETUNREACH | libc::EHOSTUNREACH => {
            "; the peer's address must be reachable from this port"
        }
        _ => "; see the kernel's log (dmesg)",
    }
}

/// For calls that return null and set `errno`.
pub(crate) fn created<T>(action: &'static str, object: *mut T) -> Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(|| last(action))
}

/// For calls that return 0, or else an error number, or -1 with `errno` set.
#[inline]
pub(crate) fn status(action: &'static str, status: c_int) -> Result<()> {
    match status {
        0 => Ok(()),
        -1 => Err(last(action)),
        errno => Err(Error::Call { action, errno: errno.saturating_abs() }),
    }
}

/// For functions that a driver need not have.
#[inline]
pub(crate) fn provided<F>(action: &'static str, function: Option<F>) -> Result<F> {
    function.ok_or(Error::Call { action, errno: libc::EOPNOTSUPP })
}

/// For destructors, which cannot return an error and so log it.
pub(crate) fn destroyed(action: &'static str, outcome: c_int) {
    if let Err(error) = status(action, outcome) {
        tracing::debug!("{error}");
    }
}

fn last(action: &'static str) -> Error {
    let errno = io::Error::last_os_error().raw_os_error().filter(|&errno| errno != 0);
    Error::Call { action, errno: errno.unwrap_or(libc::EIO) }
}
