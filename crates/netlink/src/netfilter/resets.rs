//! A table that keeps this host from resetting one TCP connection.

use std::net::{IpAddr, SocketAddr};

use shunt_sys::Result;

use super::Owner;
use super::encode::Comparison::{Equal, NotEqual};
use super::encode::{Batch, Header, Meta, discard, load_header, load_meta, mask, require};

const CHAIN: &str = "resets";
/// The data offset and the flags, of which this is RST.
const FLAGS_AT: u32 = 12;
const RESET: [u8; 2] = [0, 0x04];

/// Drops the resets that leave for `remote` from this port. It comes before connection tracking,
/// which would believe them.
pub(crate) fn withhold(owner: &mut Owner, id: u64, port: u16, remote: SocketAddr) -> Result<()> {
    let (destination_at, destination) = match remote.ip().to_canonical() {
        IpAddr::V4(ip) => (16, ip.octets().to_vec()),
        IpAddr::V6(ip) => (24, ip.octets().to_vec()),
    };
    let name = format!("{}{id}", owner.table_name()?);
    let mut batch = Batch::new(family_of(remote), &name);
    batch.add_owned_table();
    batch.add_output_chain(CHAIN);
    batch.add_rule(
        CHAIN,
        &[
            load_meta(0, Meta::Transport),
            require(Equal, &[libc::IPPROTO_TCP as u8]),
            load_header(0, Header::Transport, 0, 4),
            require(Equal, [port, remote.port()].map(u16::to_be_bytes).as_flattened()),
            load_header(0, Header::Ip, destination_at, destination.len() as u32),
            require(Equal, &destination),
            load_header(0, Header::Transport, FLAGS_AT, 2),
            mask(RESET),
            require(NotEqual, &[0; 2]),
            discard(),
        ],
    );
    owner.commit(batch.finish())
}

/// Undoes [`withhold`].
pub(crate) fn allow(owner: &mut Owner, id: u64, remote: SocketAddr) -> Result<()> {
    let name = format!("{}{id}", owner.table_name()?);
    let mut batch = Batch::new(family_of(remote), &name);
    batch.delete_table();
    owner.commit(batch.finish())
}

fn family_of(address: SocketAddr) -> i32 {
    if address.ip().to_canonical().is_ipv4() { libc::NFPROTO_IPV4 } else { libc::NFPROTO_IPV6 }
}
