//! Creating completion queues and queue pairs on memory that libmlx5 allocated.

use std::ptr::NonNull;

use shunt_model::{Attachment, CqLayout, Error, QpKind, QpLayout};
use shunt_sys::{Errno, Result};

use super::device::COMPLETION_VECTORS;
use super::{CORE_OUT, DRIVER_IN, DRIVER_OUT, core_input};
use crate::abi::{
    CreateCq, CreateQp, DriverCreateCq, DriverCreateQp, DriverQpCreated, ModifyCq, QpCreated,
};
use crate::context::Context;
use crate::mailbox::Job;
use crate::objects::{Cq, Object, Qp};
use crate::request::Request;

impl Context {
    pub(super) fn create_cq(&mut self, job: &mut Job) -> Result<()> {
        let asked: CreateCq = core_input(&job.request);
        let driver: DriverCreateCq = job.request.input(DRIVER_IN);
        let is_open = |inode| self.channels.iter().any(|channel| channel.inode == inode);
        if !job.channel.is_none_or(is_open) {
            return Err(Errno::BADF);
        }
        if asked.entries > self.settings.most_cqes || asked.vector >= COMPLETION_VECTORS {
            return Err(Errno::INVAL);
        }
        if asked.entries > self.settings.refuse_cq_above {
            return Err(Errno::NOMEM);
        }
        if driver.compression[0] != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let cqe_count = (asked.entries + 1).next_power_of_two();
        let layout = CqLayout {
            number: 0,
            buffer: self.queue(driver.buffer, cqe_count, driver.cqe_size)?,
            cqe_count,
            cqe_size: driver.cqe_size,
            record: self.queue(driver.record, 2, 4)?.cast(),
            uar: self.pages.uar(driver.page.into()).ok_or(Errno::INVAL)?.start,
        };
        // SAFETY: the memory is mapped, and libmlx5 frees it only after destroying the queue.
        let number = unsafe { self.card.attach_cq(&layout) }.map_err(Error::errno)?;
        let cq = Cq {
            number,
            user_handle: Some(asked.user_handle),
            channel: job.channel,
            vector: asked.vector,
        };
        let handle = self.objects.insert(Object::Cq(cq), &[]);
        job.request.output(CORE_OUT, &[handle, cqe_count - 1, 0, 16]);
        job.request.output(DRIVER_OUT, &number);
        Ok(())
    }

    pub(super) fn moderate_cq(&mut self, request: &Request) -> Result<()> {
        const MODERATE: u32 = 1;
        let ModifyCq { handle, mask, count, micros, .. } = core_input(request);
        if mask != MODERATE || !self.settings.moderation {
            return Err(Errno::OPNOTSUPP);
        }
        self.card
            .moderate_cq(self.objects.cq(handle)?.number, count, micros)
            .map_err(Error::errno)?;
        self.moderation = [count, micros];
        Ok(())
    }

    pub(super) fn create_qp(&mut self, job: &mut Job) -> Result<()> {
        const HAS_TIS: u32 = 2;
        let asked: CreateQp = core_input(&job.request);
        let driver: DriverCreateQp = job.request.input(DRIVER_IN);
        let kind = self.qp_kind(&asked, &driver, job.may_use_raw_packets)?;
        let [_, _, send_segments, receive_segments, _] = asked.limits;
        if driver.send_blocks.max(driver.receive_wqes) > self.settings.most_wqes
            || send_segments.max(receive_segments) > self.settings.most_segments
        {
            return Err(Errno::INVAL);
        }
        let receive_stride = 1 << driver.log_receive_stride.clamp(4, 15);
        let receive_len = u64::from(driver.receive_wqes) * u64::from(receive_stride);
        let send_buffer = match kind {
            QpKind::RawPacket | QpKind::Ipoib { .. } => driver.send_buffer,
            _ => driver.buffer.wrapping_add(receive_len),
        };
        let (register, blueflame_size) =
            self.pages.send_register(driver.page).ok_or(Errno::INVAL)?;
        let layout = QpLayout {
            number: 0,
            record: self.queue(driver.record, 2, 4)?.cast(),
            send_buffer: self.queue(send_buffer, driver.send_blocks, 64)?,
            send_blocks: driver.send_blocks,
            receive_buffer: self.queue(driver.buffer, driver.receive_wqes, receive_stride)?,
            receive_wqes: driver.receive_wqes,
            receive_stride,
            register,
            blueflame_size,
        };
        let owner = Attachment {
            kind,
            domain: self.objects.domain(asked.domain)?,
            user_index: driver.user_index,
            send_cq: self.objects.cq(asked.send_cq)?.number,
            receive_cq: self.objects.cq(asked.receive_cq)?.number,
            registers: 2,
        };
        // SAFETY: the memory is mapped, and libmlx5 frees it only after destroying the queue.
        let number = unsafe { self.card.attach_qp(&layout, &owner) }.map_err(Error::errno)?;
        let (user_handle, mut limits) = (Some(asked.user_handle), asked.limits);
        limits[1] = driver.receive_wqes;
        let qp = Qp { number, kind, user_handle, limits, lag_port: 0, was_queried: false };
        let handle =
            self.objects.insert(Object::Qp(qp), &[asked.domain, asked.send_cq, asked.receive_cq]);
        let len = size_of::<QpCreated>() as u32;
        job.request
            .output(CORE_OUT, &QpCreated { handle, number, limits, len, ..Default::default() });
        let comp_mask = if kind == QpKind::RawPacket && self.is_devx { HAS_TIS } else { 0 };
        job.request
            .output(DRIVER_OUT, &DriverQpCreated { comp_mask, tis: number, ..Default::default() });
        Ok(())
    }

    fn qp_kind(
        &mut self,
        asked: &CreateQp,
        driver: &DriverCreateQp,
        privileged: bool,
    ) -> Result<QpKind> {
        const RELIABLE: u8 = 2;
        const DATAGRAM: u8 = 4;
        const RAW_PACKET: u8 = 8;
        const BLOCK_MULTICAST_LOOPBACK: u32 = 1 << 1;
        const SOURCE_QP: u32 = 1 << 10;
        const SCATTER_TO_CQE: u32 = 1 << 1;
        let kind = match (asked.qp_type, asked.flags & !BLOCK_MULTICAST_LOOPBACK) {
            _ if asked.has_shared_queue != 0 => {
                return Err(Errno::OPNOTSUPP);
            }
            (RELIABLE, 0) => {
                QpKind::Reliable { scatter_to_cqe: driver.flags & SCATTER_TO_CQE != 0 }
            }
            (DATAGRAM, 0) => QpKind::Datagram,
            (DATAGRAM, SOURCE_QP) if self.identity.is_infiniband() => {
                QpKind::Ipoib { source_qp: asked.source_qp }
            }
            (RAW_PACKET, 0) if !self.identity.is_infiniband() => QpKind::RawPacket,
            _ => return Err(Errno::OPNOTSUPP),
        };
        let is_raw = matches!(kind, QpKind::RawPacket | QpKind::Ipoib { .. });
        if is_raw && !(privileged && self.settings.raw_packet) {
            return Err(Errno::PERM);
        }
        if kind != QpKind::RawPacket {
            self.fabric.join(&mut self.card, &mut self.complaints)?;
        } else if let Some(reason) = &self.unplugged {
            self.complaints.push(reason.clone());
            return Err(Errno::NODEV);
        }
        Ok(kind)
    }

    /// Checks the memory of a queue or a doorbell record.
    pub(super) fn queue(&self, start: u64, entries: u32, size: u32) -> Result<NonNull<u8>> {
        #[repr(align(64))]
        struct Nothing;
        if entries == 0 {
            return Ok(NonNull::<Nothing>::dangling().cast());
        }
        Ok(self.pin(start, u64::from(entries) * u64::from(size))?.cast())
    }
}
