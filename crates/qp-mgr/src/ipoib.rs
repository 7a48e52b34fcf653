//! The WQEs of IP over InfiniBand: unreliable datagrams with Ethernet's offloads.

use shunt_mlx5::wqe::{
    AddressVector, DataSegment, EthernetSegment, InlineSegment, Opcode, SEGMENT,
};
use zerocopy::IntoBytes;

use crate::{PacketOptions, PostError, SendQueue, Tracking};

/// What follows a datagram's headers.
#[derive(Clone, Copy, Debug)]
pub enum IpoibPayload<'a> {
    /// Copied into the WQE.
    Inline([&'a [u8]; 2]),
    /// Registered memory, which is the card's until a completion. Empty pieces are left out.
    Pointers([DataSegment; 2]),
}

impl SendQueue {
    /// Posts a datagram. `headers` start with IPoIB's, and are copied into the WQE.
    pub fn post_ipoib(
        &mut self,
        to: &AddressVector,
        headers: &[u8],
        payload: IpoibPayload<'_>,
        options: PacketOptions,
        tracking: Tracking,
    ) -> Result<(), PostError> {
        const ZEROS: [u8; SEGMENT] = [0; SEGMENT];
        let ethernet = EthernetSegment::new(options.checksums, 0, headers.len() as u16);
        let padding = (size_of::<EthernetSegment>() + headers.len()).wrapping_neg() % SEGMENT;
        let announcement;
        let [first, second, third]: [&[u8]; 3] = match &payload {
            IpoibPayload::Inline([[], []]) => [&[]; 3],
            IpoibPayload::Inline([first, second]) => {
                announcement = InlineSegment::new((first.len() + second.len()) as u32);
                [announcement.as_bytes(), first, second]
            }
            IpoibPayload::Pointers([first, second]) => {
                let [first, second] = [first, second]
                    .map(|piece| if piece.is_empty() { &[][..] } else { piece.as_bytes() });
                [first, second, &[]]
            }
        };
        let (vector, ethernet) = (to.as_bytes(), ethernet.as_bytes());
        let parts = [vector, &ZEROS, ethernet, headers, &ZEROS[..padding], first, second, third];
        self.post_parts(options.opcode(Opcode::Send), &parts, tracking)
    }
}
