//! The options that select which kind of card is modelled.

/// The largest IP packet that a ConnectX carries.
pub(crate) const LARGEST_MTU: usize = 9978;
/// What a frame adds to an IP packet: the Ethernet header and one VLAN tag.
pub(crate) const FRAME_OVERHEAD: usize = 18;
/// The most entries in a work queue.
pub(crate) const LARGEST_WORK_QUEUE: u32 = 32768;
/// The most entries in a completion queue.
pub(crate) const LARGEST_COMPLETION_QUEUE: u32 = 1 << 22;

/// The ways in which real cards differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// How many of a frame's first bytes a WQE must inline: 0 or 18.
    pub min_inline: usize,
    /// Whether it fails multi-packet WQEs although it needs no inline header, and so offers them.
    pub refuses_multi_packet: bool,
    /// Whether a whole WQE may be written to the send register.
    pub blueflame: bool,
    /// The largest payload of one LSO WQE; 0 if the card cannot segment.
    pub lso_limit: usize,
    /// Whether a send queue's rate can be limited.
    pub pacing: bool,
    /// Whether receive completions carry a time.
    pub timestamps: bool,
    /// Whether a rule for a UDP port takes a datagram's first fragment. A ConnectX's does not.
    pub first_fragments: bool,
    /// Whether the driver runs while the card steps, so that a register may be seen half written.
    pub concurrent: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            min_inline: 18,
            refuses_multi_packet: false,
            blueflame: true,
            lso_limit: 1 << 18,
            pacing: true,
            timestamps: true,
            first_fragments: false,
            concurrent: false,
        }
    }
}
