//! The capture format that Wireshark and tshark read.

use std::io::{self, Write};

use shunt_stats::{Direction, Packet};

/// Writes one section of draft-ietf-opsawg-pcapng, little-endian.
pub(crate) struct Pcapng<W> {
    out: W,
    interfaces: Vec<String>,
}

impl<W: Write> Pcapng<W> {
    pub(crate) fn start(out: W) -> io::Result<Self> {
        const SECTION_HEADER: u32 = 0x0a0d_0d0a;
        const BYTE_ORDER: [u8; 4] = 0x1a2b_3c4d_u32.to_le_bytes();
        const VERSION_1_0: [u8; 4] = [1, 0, 0, 0];
        const UNKNOWN_LENGTH: [u8; 8] = [0xff; 8];
        let mut file = Self { out, interfaces: Vec::new() };
        file.block(SECTION_HEADER, &[&BYTE_ORDER, &VERSION_1_0, &UNKNOWN_LENGTH], &[])
            .map(|()| file)
    }

    pub(crate) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub(crate) fn packet(&mut self, packet: &Packet) -> io::Result<()> {
        const ENHANCED_PACKET: u32 = 6;
        const FLAGS: u16 = 2;
        let len = packet.bytes.len() as u32;
        let interface = self.interface(&packet.interface)?;
        let fields = [interface, (packet.nanos >> 32) as u32, packet.nanos as u32, len, len];
        let direction = if packet.direction == Direction::In { 1 } else { 2 };
        let fields = fields.map(u32::to_le_bytes).concat();
        self.block(ENHANCED_PACKET, &[&fields, &packet.bytes], &[(FLAGS, &[direction, 0, 0, 0])])
    }

    /// The interface's number in the file, which describes it when it first appears.
    fn interface(&mut self, name: &str) -> io::Result<u32> {
        const INTERFACE_DESCRIPTION: u32 = 1;
        const ETHERNET_UNCUT: [u8; 8] = [1, 0, 0, 0, 0, 0, 0, 0];
        const NAME: u16 = 2;
        const NANOSECONDS: (u16, &[u8]) = (9, &[9]);
        if let Some(number) = self.interfaces.iter().position(|known| known == name) {
            return Ok(number as u32);
        }
        self.block(
            INTERFACE_DESCRIPTION,
            &[&ETHERNET_UNCUT],
            &[(NAME, name.as_bytes()), NANOSECONDS],
        )?;
        self.interfaces.push(name.into());
        Ok(self.interfaces.len() as u32 - 1)
    }

    fn block(&mut self, kind: u32, fields: &[&[u8]], options: &[(u16, &[u8])]) -> io::Result<()> {
        const END_OF_OPTIONS: (u16, &[u8]) = (0, &[]);
        /// The kind, and the length at both ends.
        const FRAMING_LEN: u32 = 12;
        let mut body = fields.concat();
        for (code, value) in options.iter().chain([&END_OF_OPTIONS]) {
            body.resize(body.len().next_multiple_of(4), 0);
            body.extend([*code, value.len() as u16].map(u16::to_le_bytes).as_flattened());
            body.extend(*value);
        }
        let len = (body.len() as u32 + FRAMING_LEN).to_le_bytes();
        [&kind.to_le_bytes()[..], &len, &body, &len]
            .iter()
            .try_for_each(|it| self.out.write_all(it))
    }
}
