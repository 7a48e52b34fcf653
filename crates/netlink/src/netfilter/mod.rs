//! Transactions that change nftables.

mod attributes;
pub mod encode;
pub(crate) mod resets;

use std::os::fd::{AsFd, BorrowedFd};

use rustix::net::netlink::SocketAddrNetlink;
use shunt_sys::{HiddenFd, Result};

use crate::message::{self, NLA_F_NESTED, NetfilterHeader, Request};
use crate::socket::{NETFILTER, Socket};

const NFNL_SUBSYS_NFTABLES: u16 = 10;
const NFNL_MSG_BATCH_BEGIN: u16 = 0x10;
const NFNL_MSG_BATCH_END: u16 = 0x11;

/// Shunt does not judge flows by these tables, so no administrator's may have such a name by chance.
const OWN_TABLE_PREFIX: &str = "shunt-private-";

/// Whether [`Owner::table_name`] could have given this name.
pub fn is_own_table(name: &[u8]) -> bool {
    let port = name.strip_prefix(OWN_TABLE_PREFIX.as_bytes());
    port.is_some_and(|port| !port.is_empty() && port.iter().all(u8::is_ascii_digit))
}

/// Encoded attributes, which can be joined end to end.
pub type Bytes = Vec<u8>;

/// An attribute with these bytes.
pub fn attribute(kind: u16, value: &[u8]) -> Bytes {
    let mut bytes = Bytes::new();
    message::append_attribute(&mut bytes, kind, value);
    bytes
}

/// An attribute with a number, which netfilter wants big-endian.
pub fn number(kind: u16, number: u32) -> Bytes {
    attribute(kind, &number.to_be_bytes())
}

/// An attribute with a C string.
pub fn text(kind: u16, text: &str) -> Bytes {
    attribute(kind, &[text.as_bytes(), &[0]].concat())
}

/// An attribute that holds others.
pub fn nest(kind: u16, attributes: &[Bytes]) -> Bytes {
    attribute(kind | NLA_F_NESTED, &attributes.concat())
}

/// Messages that take effect together or not at all.
#[derive(Debug, Default)]
pub struct Transaction(Bytes);

impl Transaction {
    /// Adds a message of a kind from `enum nf_tables_msg_types`, for a family of tables.
    pub fn push(&mut self, kind: u16, flags: u16, family: u8, attributes: &[u8]) {
        let mut request =
            Request::new(NFNL_SUBSYS_NFTABLES << 8 | kind, flags, NetfilterHeader::new(family));
        request.append(attributes);
        self.0.extend(request.seal(0));
    }
}

/// A socket that commits transactions. A table that it owns lasts until its last copy closes.
#[derive(Debug)]
pub struct Owner(pub(crate) Socket);

impl Owner {
    /// Opens one in the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        Socket::open(NETFILTER).map(Self)
    }

    /// Duplicates an owner's socket, which may have come from another process.
    pub fn duplicate(socket: BorrowedFd<'_>) -> Result<Self> {
        HiddenFd::duplicate(socket).map(Socket::new).map(Self)
    }

    /// The socket's netlink port ID, which is unique in the namespace.
    pub fn port(&self) -> Result<u32> {
        Ok(SocketAddrNetlink::try_from(rustix::net::getsockname(self)?)?.pid())
    }

    /// The name for a table that it owns.
    pub fn table_name(&self) -> Result<String> {
        Ok(format!("{OWN_TABLE_PREFIX}{}", self.port()?))
    }

    /// Fails with the error of the first message that the kernel refuses.
    pub fn commit(&mut self, transaction: Transaction) -> Result<()> {
        let header = NetfilterHeader::of_batch(NFNL_SUBSYS_NFTABLES);
        let [mut begin, mut end] =
            [NFNL_MSG_BATCH_BEGIN, NFNL_MSG_BATCH_END].map(|kind| Request::new(kind, 0, header));
        self.0.send_unacknowledged(&[begin.seal(0), &transaction.0, end.seal(0)].concat())
    }
}

impl AsFd for Owner {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
