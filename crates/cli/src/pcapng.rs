//! The capture format that Wireshark and tshark read.

use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use pcap_file::DataLink;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::{PcapNgWriteError, PcapNgWriter};
use shunt_stats::{Direction, Packet};

/// Writes captured packets as one pcapng section.
pub(crate) struct Pcapng<W: Write> {
    writer: PcapNgWriter<W>,
    /// The names of the interfaces described so far. A packet refers to one by its index.
    interfaces: Vec<String>,
}

impl<W: Write> Pcapng<W> {
    pub(crate) fn start(out: W) -> Result<Self> {
        Ok(Self { writer: PcapNgWriter::new(out).map_err(unwrap_io)?, interfaces: Vec::new() })
    }

    pub(crate) fn flush(&mut self) -> Result<()> {
        Ok(self.writer.get_mut().flush()?)
    }

    pub(crate) fn packet(&mut self, packet: &Packet) -> Result<()> {
        /// Values of the `epb_flags` option.
        const INBOUND: u32 = 1;
        const OUTBOUND: u32 = 2;
        let flags = if packet.direction == Direction::In { INBOUND } else { OUTBOUND };
        let block = EnhancedPacketBlock {
            interface_id: self.interface_id(&packet.interface)?,
            timestamp: Duration::from_nanos(packet.nanos),
            original_len: packet.bytes.len() as u32,
            data: packet.bytes.as_slice().into(),
            options: vec![EnhancedPacketOption::Flags(flags)],
        };
        self.writer.write_pcapng_block(block).map(drop).map_err(unwrap_io)
    }

    /// Writes the interface's description before its first packet.
    fn interface_id(&mut self, name: &str) -> Result<u32> {
        const NO_SNAP_LIMIT: u32 = 0;
        if let Some(id) = self.interfaces.iter().position(|known| known == name) {
            return Ok(id as u32);
        }
        let block = InterfaceDescriptionBlock {
            linktype: DataLink::ETHERNET,
            snaplen: NO_SNAP_LIMIT,
            options: vec![
                InterfaceDescriptionOption::IfName(name.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ],
        };
        self.writer.write_pcapng_block(block).map_err(unwrap_io)?;
        self.interfaces.push(name.into());
        Ok(self.interfaces.len() as u32 - 1)
    }
}

/// Passes an I/O error on as itself, so that `main` recognises a closed pipe and stays quiet.
fn unwrap_io(error: PcapNgWriteError) -> anyhow::Error {
    match error {
        PcapNgWriteError::Io(error) => error.into(),
        other => other.into(),
    }
}
