//! CREATE_CQ and CREATE_QP.

use std::ptr::NonNull;

use shunt_model::{Attachment, CqLayout, QpKind, QpLayout};

use super::fields::{
    Command, Field, MIGRATED, MIGRATION, NUMBER, OPCODE, QUEUE_COMMAND_LEN, Reply, qp,
};
use super::{BAD_INPUT_LENGTH, BAD_OPCODE, BAD_RESOURCE, EVENT_QUEUE, Firmware, Refusal, demand};
use crate::objects::{Cq, DOMAIN_NUMBER_OFFSET, Object, Qp};

const CREATE_CQ: u32 = 0x400;
const CREATE_QP: u32 = 0x500;
const NO_UAR: Refusal = Refusal(BAD_RESOURCE, "uar_page names no doorbell page");

const fn cq(offset: usize, width: usize) -> Field {
    Field(0x80 + offset, width)
}

const CQE_SIZE: Field = cq(0x08, 3);
const CQ_RECORD_UMEM: Field = cq(0x20, 32);
const LOG_CQ_SIZE: Field = cq(0x63, 5);
const CQ_UAR: Field = cq(0x68, 24);
const CQ_EVENT_QUEUE: Field = cq(0xa0, 32);
const CQ_RECORD: Field = cq(0x1c0, 0);
const CQ_UMEM_OFFSET: Field = Field(0x280, 0);
const CQ_UMEM: Field = Field(0x2c0, 32);

const SERVICE: Field = qp(0x08, 8);
const ISOLATED_VL: Field = qp(0x12, 1);
const DOMAIN: Field = qp(0x28, 24);
const LOG_RECEIVE_WQES: Field = qp(0x49, 4);
const LOG_RECEIVE_SEGMENTS: Field = qp(0x4d, 3);
const NO_SEND_QUEUE: Field = qp(0x50, 1);
const LOG_SEND_BLOCKS: Field = qp(0x51, 4);
const TIMESTAMP_FORMAT: Field = qp(0x58, 2);
const QP_UAR: Field = qp(0x68, 24);
const USER_INDEX: Field = qp(0x88, 24);
const SEND_CQ: Field = qp(0x3e8, 24);
const RECEIVE_CQ: Field = qp(0x4e8, 24);
const QP_RECORD: Field = qp(0x500, 0);
const RECEIVE_QUEUE_TYPE: Field = qp(0x565, 3);
const SCATTER_TO_CQE: Field = qp(0x638, 8);
const QP_RECORD_UMEM: Field = qp(0x720, 32);
const QP_UMEM_OFFSET: Field = Field(0x800, 0);
const QP_UMEM: Field = Field(0x840, 32);

impl Firmware<'_> {
    /// Returns the new object's handle.
    pub(super) fn create_object(
        &mut self,
        command: Command<'_>,
        reply: &mut Reply,
    ) -> Result<u32, Refusal> {
        let (number, handle) = match command.get(OPCODE) {
            CREATE_CQ | CREATE_QP if command.0.len() < QUEUE_COMMAND_LEN => {
                return Err(Refusal(BAD_INPUT_LENGTH, "the command is shorter than 272 bytes"));
            }
            CREATE_CQ => self.create_devx_cq(command)?,
            CREATE_QP => self.create_devx_qp(command)?,
            _ => return Err(Refusal(BAD_OPCODE, "the model creates only CQs and QPs")),
        };
        reply.set(NUMBER, number);
        Ok(handle)
    }

    fn create_devx_cq(&mut self, command: Command<'_>) -> Result<(u32, u32), Refusal> {
        let cqe_count = 1 << command.get(LOG_CQ_SIZE);
        demand(cqe_count - 1 <= self.settings.most_cqes, "log_cq_size is above the capability")?;
        demand(command.get(CQE_SIZE) <= 1, "cqe_sz is neither 64 nor 128 bytes")?;
        demand(command.get(CQ_EVENT_QUEUE) == EVENT_QUEUE, "c_eqn names no event queue")?;
        let cqe_size = 64 << command.get(CQE_SIZE);
        let layout = CqLayout {
            number: 0,
            buffer: self.in_umem(command, CQ_UMEM, CQ_UMEM_OFFSET, cqe_count * cqe_size)?,
            cqe_count,
            cqe_size,
            record: self.in_umem(command, CQ_RECORD_UMEM, CQ_RECORD, 8)?.cast(),
            uar: self.pages.uar(command.get(CQ_UAR)).ok_or(NO_UAR)?.start,
        };
        // SAFETY: the memory lies within umems, which cannot be deregistered before the queue.
        let number = unsafe { self.card.attach_cq(&layout) }?;
        let cq = Object::Cq(Cq { number, user_handle: None, channel: None, vector: 0 });
        Ok((number, self.objects.insert(cq, &[CQ_UMEM, CQ_RECORD_UMEM].map(|it| command.get(it)))))
    }

    fn create_devx_qp(&mut self, command: Command<'_>) -> Result<(u32, u32), Refusal> {
        const OWN_QUEUE: u32 = 0;
        const NO_QUEUE: u32 = 3;
        self.check_qp_modes(command)?;
        let receive_wqes = match command.get(RECEIVE_QUEUE_TYPE) {
            OWN_QUEUE => 1 << command.get(LOG_RECEIVE_WQES),
            NO_QUEUE => 0,
            _ => return Err(Refusal(BAD_RESOURCE, "the model has no shared receive queues")),
        };
        let send_blocks = (1 - command.get(NO_SEND_QUEUE)) << command.get(LOG_SEND_BLOCKS);
        let largest = send_blocks.max(receive_wqes);
        demand(largest <= self.settings.most_wqes, "a queue's size is above the capability")?;
        let receive_stride = 16 << command.get(LOG_RECEIVE_SEGMENTS);
        let receive_len = (receive_wqes * receive_stride).next_multiple_of(64);
        let buffer =
            self.in_umem(command, QP_UMEM, QP_UMEM_OFFSET, receive_len + send_blocks * 64)?;
        let (register, blueflame_size) =
            self.pages.send_register(command.get(QP_UAR)).ok_or(NO_UAR)?;
        let layout = QpLayout {
            number: 0,
            record: self.in_umem(command, QP_RECORD_UMEM, QP_RECORD, 8)?.cast(),
            send_buffer: buffer.map_addr(|start| start.saturating_add(receive_len as usize)),
            send_blocks,
            receive_buffer: buffer,
            receive_wqes,
            receive_stride,
            register,
            blueflame_size,
        };
        let domain = command.get(DOMAIN).wrapping_sub(DOMAIN_NUMBER_OFFSET);
        let cq = |field| self.objects.numbered_cq(command.get(field)).map(|(handle, _)| handle);
        let cqs = cq(SEND_CQ).zip(cq(RECEIVE_CQ));
        let (send_cq, receive_cq) =
            cqs.ok_or(Refusal(BAD_RESOURCE, "cqn_snd or cqn_rcv names no CQ"))?;
        let kind = QpKind::Reliable { scatter_to_cqe: command.get(SCATTER_TO_CQE) != 0 };
        let owner = Attachment {
            kind,
            domain: self
                .objects
                .domain(domain)
                .or(Err(Refusal(BAD_RESOURCE, "pd is not a pdn")))?,
            user_index: command.get(USER_INDEX),
            send_cq: command.get(SEND_CQ),
            receive_cq: command.get(RECEIVE_CQ),
            registers: 2,
        };
        self.fabric
            .join(self.card, self.complaints)
            .or(Err(Refusal(BAD_RESOURCE, "the card has no fabric")))?;
        // SAFETY: the memory lies within umems, which cannot be deregistered before the queue.
        let number = unsafe { self.card.attach_qp(&layout, &owner) }?;
        let qp = Object::Qp(Qp {
            number,
            kind,
            user_handle: None,
            limits: [0; 5],
            was_queried: false,
            lag_port: 0,
        });
        let uses = [domain, send_cq, receive_cq, command.get(QP_UMEM), command.get(QP_RECORD_UMEM)];
        Ok((number, self.objects.insert(qp, &uses)))
    }

    fn check_qp_modes(&self, command: Command<'_>) -> Result<(), Refusal> {
        // The context's formats are free-running, default and real-time; the capability's are
        // free-running, real-time and both.
        let format = (command.get(TIMESTAMP_FORMAT), self.settings.timestamp_format);
        let format_fits =
            self.identity.is_infiniband() || matches!(format, (0, 0 | 2) | (1, _) | (2, 1 | 2));
        demand(format_fits, "ts_format is not one that the card has")?;
        demand(command.get(SERVICE) == 0, "the model's DevX QPs are RC only")?;
        demand(command.get(MIGRATION) == MIGRATED, "pm_state is not migrated")?;
        demand(
            self.settings.isolated_vl || command.get(ISOLATED_VL) == 0,
            "the card has no isolated VL",
        )
    }

    /// The `len` bytes that a umem's id and a 64-bit offset name.
    fn in_umem(
        &self,
        command: Command<'_>,
        id: Field,
        offset: Field,
        len: u32,
    ) -> Result<NonNull<u8>, Refusal> {
        let Some(Object::Umem(memory)) = self.objects.get(command.get(id)) else {
            return Err(Refusal(BAD_RESOURCE, "a umem id names no umem"));
        };
        let offset = u64::from_be_bytes(command.bytes(offset)) as usize;
        let fits = offset.checked_add(len as usize).is_some_and(|end| end <= memory.len());
        demand(fits, "a queue or doorbell record does not fit in its umem")?;
        Ok(memory.cast::<u8>().map_addr(|start| start.saturating_add(offset)))
    }
}
