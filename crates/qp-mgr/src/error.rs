//! Why a queue pair did not open.

use shunt_mlx5::BadGeometry;
use shunt_sys::Errno;

/// Why a queue pair did not open, with what the user can do about it.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum OpenError {
    #[error(
        "no RDMA card is behind this interface; to accelerate it anyway, name it in \
         SHUNT_INTERFACES (--interface) with SHUNT_DEVICE=auto"
    )]
    NoCard,
    #[error("the mlx5 device needs a ConnectX-4 or later; use SHUNT_DEVICE=auto")]
    NotMlx5,
    #[error(
        "this bond's members share one RDMA device, but their card reports no hardware LAG; use SHUNT_DEVICE=packet"
    )]
    NotLag,
    #[error("cannot list the network interfaces: {0}")]
    Links(Errno),
    #[error("cannot allocate packet buffers: {0}; lower SHUNT_MEMORY")]
    Memory(Errno),
    #[error("{0}; use SHUNT_DEVICE=verbs")]
    Geometry(#[from] BadGeometry),
    #[error(transparent)]
    Verbs(#[from] shunt_verbs::Error),
    #[error(transparent)]
    Other(#[from] std::io::Error),
}
