//! What cards send each other. The format is the model's own, not InfiniBand's.

use zerocopy::{Immutable, IntoBytes, KnownLayout, TryFromBytes};

use super::Route;

/// The most payload in one message. It is a multiple of every path MTU.
pub(super) const CHUNK: usize = 32 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Kind {
    #[default]
    Request,
    Response,
    Datagram,
}

/// What became of a request.
#[derive(Clone, Copy, Debug, Default, PartialEq, TryFromBytes, IntoBytes, Immutable)]
#[repr(u8)]
pub(super) enum Outcome {
    #[default]
    Done,
    /// No QP accepted it. Reporting that spares the model from telling a slow peer from an absent
    /// one by a timeout.
    Lost,
    /// No receive WQE was posted; the detail is how long to wait.
    NotReady,
    /// The detail is the requester's syndrome.
    Refused,
}

#[derive(Clone, Copy, Debug, Default, TryFromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(super) struct Header {
    pub(super) address: u64,
    pub(super) to_qp: u32,
    pub(super) from_qp: u32,
    pub(super) psn: u32,
    pub(super) mtu: u32,
    /// Where this chunk lies in the whole message, and how long that is.
    pub(super) offset: u32,
    pub(super) total: u32,
    /// The rkey, or the Q_Key.
    pub(super) key: u32,
    pub(super) immediate: u32,
    pub(super) gid: [u8; 16],
    pub(super) source_gid: [u8; 16],
    pub(super) mac: [u8; 6],
    pub(super) lid: u16,
    pub(super) source_lid: u16,
    pub(super) kind: Kind,
    pub(super) opcode: u8,
    pub(super) outcome: Outcome,
    pub(super) detail: u8,
    pub(super) solicited: bool,
    pub(super) loopback: bool,
}

impl Header {
    pub(super) fn along(route: Route) -> Self {
        match route {
            Route::Loopback => Self { loopback: true, ..Self::default() },
            Route::Lid(lid) => Self { lid, ..Self::default() },
            Route::Roce { gid, mac } => Self { gid, mac, ..Self::default() },
        }
    }

    pub(super) fn route(&self) -> Route {
        match self.lid {
            _ if self.loopback => Route::Loopback,
            0 => Route::Roce { gid: self.gid, mac: self.mac },
            lid => Route::Lid(lid),
        }
    }

    pub(super) fn response(&self, outcome: Outcome, detail: u8) -> Self {
        let (to_qp, from_qp) = (self.from_qp, self.to_qp);
        Self { kind: Kind::Response, to_qp, from_qp, outcome, detail, ..*self }
    }

    pub(super) fn chunk_len(&self) -> usize {
        (self.total.saturating_sub(self.offset) as usize).min(CHUNK)
    }

    pub(super) fn is_last(&self) -> bool {
        self.offset as usize + CHUNK >= self.total as usize
    }

    /// The sequence number after this chunk's packets.
    pub(super) fn next_psn(&self) -> u32 {
        let packets = (self.chunk_len() as u32).div_ceil(self.mtu.max(1)).max(1);
        self.psn.wrapping_add(packets) & 0xff_ffff
    }
}
