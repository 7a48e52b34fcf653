//! Opening a context, and describing the device and its port.

use shunt_model::Card;
use shunt_sys::{Errno, Result};

use super::{CORE_OUT, DRIVER_IN, DRIVER_OUT, core_input};
use crate::abi::{ContextRequest, ContextResponse, Device, DriverDevice, Port};
use crate::context::Context;
use crate::control::Settings;
use crate::identity::Identity;
use crate::mailbox::Job;
use crate::request::Request;

pub(super) const COMPLETION_VECTORS: u32 = 8;
pub(super) const HIGHEST_RATE: u32 = 100_000_000;
/// The size of the GID table. Entries past the card's addresses are empty.
const GIDS: u32 = 8;
const MOST_OBJECTS: u32 = 1 << 16;
const RAW_PACKET_TYPE: u32 = 1 << 8;

/// What the commands that describe the device may read. They change nothing.
pub(super) struct Description<'a> {
    card: &'a Card,
    settings: &'a Settings,
    identity: &'a Identity,
}

impl<'a> Description<'a> {
    pub(super) fn of(Context { card, settings, identity, .. }: &'a Context) -> Self {
        Self { card, settings, identity }
    }

    /// Answers `GET_CONTEXT`, and returns whether the context is for DevX.
    pub(super) fn get_context(&self, job: &mut Job) -> Result<bool> {
        const WANTS_DEVX: u32 = 1;
        const DYNAMIC_UARS: u64 = 2;

        let asked: ContextRequest = job.request.input(DRIVER_IN);
        let (settings, card) = (self.settings, self.settings.card);
        if asked.library_caps & DYNAMIC_UARS == 0 || asked.flags & WANTS_DEVX != 0 && !settings.devx
        {
            return Err(Errno::OPNOTSUPP);
        }
        let response = ContextResponse {
            qp_table_size: 1 << 18,
            register_size: if card.blueflame { 512 } else { 0 },
            cache_line: 64,
            largest_send_wqe: settings.largest_wqe,
            largest_receive_wqe: 512,
            most_send_blocks: settings.most_wqes,
            most_receive_wqes: settings.most_wqes,
            ports: 1,
            comp_mask: card.timestamps.into(),
            len: size_of::<ContextResponse>() as u32,
            cqe_version: 1,
            commands_with_driver_data: 3,
            min_inline_mode: if card.min_inline == 0 { 1 } else { 2 },
            clock_info_versions: card.timestamps.into(),
            log_uar_size: 12,
            uars_per_page: 1,
            ..ContextResponse::default()
        };
        job.request.output(CORE_OUT, &[job.new_fd, COMPLETION_VECTORS as i32]);
        job.request.output(DRIVER_OUT, &response);
        Ok(asked.flags & WANTS_DEVX != 0)
    }

    pub(super) fn query_device(&self, request: &mut Request) -> Result<()> {
        const PORT_ACTIVE_EVENT: u32 = 1 << 10;
        const RNR_NAK: u32 = 1 << 12;
        const UD_AND_RAW_CHECKSUM: u32 = 1 << 18 | 1 << 26;
        const FLOW_STEERING: u32 = 1 << 29;
        const RAW_PACKET_CHECKSUM: u32 = 1 << 2;
        const ENHANCED_MULTI_PACKET: u32 = 1 << 1 | 1 << 2;
        let (settings, card) = (self.settings, self.settings.card);
        let when = |condition: bool, value: u32| if condition { value } else { 0 };
        let flags = PORT_ACTIVE_EVENT
            | RNR_NAK
            | FLOW_STEERING
            | when(settings.checksum, UD_AND_RAW_CHECKSUM);
        let device = Device {
            firmware: 16 << 32 | 35 << 16,
            node_guid: self.identity.guid,
            system_guid: self.identity.guid,
            largest_region: u64::MAX,
            page_sizes: !0xfff,
            vendor: 0x02c9,
            part: 0x1017,
            most_qps: MOST_OBJECTS,
            most_wqes: settings.most_wqes,
            flags,
            most_segments: settings.most_segments,
            most_read_segments: settings.most_segments,
            most_cqs: MOST_OBJECTS,
            most_cqes: settings.most_cqes,
            most_regions: MOST_OBJECTS,
            most_domains: MOST_OBJECTS,
            most_reads_served: 16,
            most_reads_in_all: MOST_OBJECTS,
            most_reads_started: 16,
            most_groups: MOST_OBJECTS,
            most_members: 240,
            most_memberships: MOST_OBJECTS,
            most_address_handles: MOST_OBJECTS,
            pkeys: 2,
            ports: 1,
            len: request.room(CORE_OUT).min(size_of::<Device>()) as u32,
            timestamp_mask: if card.timestamps { i64::MAX as u64 } else { 0 },
            clock_khz: if card.timestamps { Card::CLOCK_KHZ } else { 0 },
            extended_flags: flags.into(),
            raw_packet_caps: when(settings.checksum, RAW_PACKET_CHECKSUM),
            most_moderation: if settings.moderation { [0xffff, 0xfff, 0, 0] } else { [0; 4] },
            device_memory: settings.device_memory as u64,
            ..Device::default()
        };
        let driver = DriverDevice {
            len: size_of::<DriverDevice>() as u32,
            largest_tso: card.lso_limit as u32,
            tso_qp_types: when(card.lso_limit != 0, RAW_PACKET_TYPE),
            lowest_rate: when(card.pacing, 1),
            highest_rate: when(card.pacing, HIGHEST_RATE),
            pacing_qp_types: when(card.pacing, RAW_PACKET_TYPE),
            pacing_flags: when(card.pacing && settings.burst, 1),
            multi_packet: when(card.min_inline == 0, ENHANCED_MULTI_PACKET),
            log_stride: [6, 13],
            log_strides: [9, 16],
            striding_qp_types: when(settings.striding, RAW_PACKET_TYPE),
            ..DriverDevice::default()
        };
        request.output(CORE_OUT, &device);
        request.output(DRIVER_OUT, &driver);
        Ok(())
    }

    pub(super) fn query_port(&self, request: &mut Request) -> Result<()> {
        const DOWN: (u8, u8) = (1, 3);
        const ACTIVE: (u8, u8) = (4, 5);
        const MTU_1024: u8 = 3;
        const MTU_4096: u8 = 5;
        /// What RoCE's headers take of an Ethernet MTU, with room to spare.
        const ROCE_OVERHEAD: usize = 100;
        if core_input::<u8>(request) != 1 {
            return Err(Errno::INVAL);
        }
        let infiniband = self.identity.is_infiniband();
        let (state, physical_state) = if self.card.link_up() { ACTIVE } else { DOWN };
        let jumbo = infiniband || self.card.mtu() >= 4096 + ROCE_OVERHEAD;
        let port = Port {
            largest_message: 1 << 30,
            gids: GIDS,
            pkeys: 2,
            lid: self.identity.address.lid,
            manager_lid: infiniband.into(),
            state,
            largest_mtu: MTU_4096,
            mtu: if jumbo { MTU_4096 } else { MTU_1024 },
            lanes: 1,
            width: 2,
            speed: 32,
            physical_state,
            link_layer: if infiniband { 1 } else { 2 },
            flags: (!infiniband).into(),
            ..Port::default()
        };
        request.output(CORE_OUT, &port);
        Ok(())
    }
}
