//! The commands that create, change and destroy a card's objects.

use std::ptr::NonNull;

use rustix::mm::MapFlags;
use shunt_device::Pacing;
use shunt_sys::{Clock, Errno, Mapping};

use crate::config::{LARGEST_COMPLETION_QUEUE, LARGEST_WORK_QUEUE};
use crate::cq::Cq;
use crate::doorbell::HALF;
use crate::fabric::PLACE_SHIFT;
use crate::pacer::Pacer;
use crate::qp::Qp;
use crate::regions::Region;
use crate::strides::{Strides, StridingLayout};
use crate::wqe::{BLOCK, SEGMENT};
use crate::{
    Access, Attachment, Card, CqLayout, Error, Halves, QpKind, QpLayout, QpRequest, QpState, Rule,
    RuleId,
};

/// The doorbell page comes first in a queue's memory, and holds the doorbell record too.
const PAGE: usize = 4096;
const RECORD_AT: usize = 0x400;
const REGISTER_AT: usize = 0x800;
const MOST_RECEIVE_SEGMENTS: u32 = 32;

impl Card {
    /// Creates a CQ with the next power of two above `entries`, as `ibv_create_cq` does.
    pub fn create_cq(&mut self, entries: u32, cqe_size: u32) -> Result<CqLayout, Error> {
        self.begin_command()?;
        let cqe_count = (entries.min(LARGEST_COMPLETION_QUEUE) + 1).next_power_of_two();
        check_cq(cqe_count, cqe_size)?;
        let (memory, at) = allocate(cqe_count as usize * cqe_size as usize)?;
        let layout = CqLayout {
            number: self.next_cq,
            buffer: at(PAGE),
            cqe_count,
            cqe_size,
            record: at(RECORD_AT).cast(),
            uar: at(0),
        };
        // SAFETY: the layout lies within `memory`, which the queue owns.
        let cq = unsafe { Cq::new(&layout, Some(memory), self.core.config.concurrent) };
        cq.invalidate();
        self.core.cqs.push(cq);
        self.next_cq += 1;
        Ok(layout)
    }

    /// Has a CQ's events wait for `count` entries, or for `micros` after the first (`mlx5_ib_modify_cq`).
    /// Only [`take_armings`](Self::take_armings) notices that the time has passed.
    pub fn moderate_cq(&mut self, number: u32, count: u16, micros: u16) -> Result<(), Error> {
        self.begin_command()?;
        if micros > 0xfff {
            return Err(Error::Invalid("a moderation period has 12 bits"));
        }
        let index = self.cq_index(number)?;
        self.core.cqs[index].moderation = (count, micros);
        Ok(())
    }

    /// Destroys a CQ that no QP uses, and frees its memory.
    pub fn destroy_cq(&mut self, number: u32) -> Result<(), Error> {
        let index = self.cq_index(number)?;
        if self.qps.iter().any(|qp| qp.send_cq == number || qp.receive_cq == number) {
            return Err(Error::Busy("completion queue"));
        }
        self.core.cqs.remove(index);
        Ok(())
    }

    /// Creates a raw-packet QP in RESET.
    pub fn create_qp(&mut self, request: &QpRequest) -> Result<QpLayout, Error> {
        self.create_qp_of(QpKind::RawPacket, request)
    }

    /// Creates a QP of any kind in RESET.
    pub fn create_qp_of(&mut self, kind: QpKind, request: &QpRequest) -> Result<QpLayout, Error> {
        self.begin_command()?;
        self.cq_index(request.send_cq).and(self.cq_index(request.receive_cq))?;
        let round_up = |count: u32| count.min(2 * LARGEST_WORK_QUEUE).next_power_of_two();
        let (send_blocks, receive_wqes) =
            (round_up(request.send_blocks), round_up(request.receive_wqes));
        let receive_stride = round_up(request.receive_segments) * SEGMENT as u32;
        check_qp(send_blocks, receive_wqes, receive_stride)?;
        let send_len = send_blocks as usize * BLOCK;
        let (memory, at) = allocate(send_len + (receive_wqes * receive_stride) as usize)?;
        let layout = QpLayout {
            number: self.unused_qp_number()?,
            record: at(RECORD_AT).cast(),
            send_buffer: at(PAGE),
            send_blocks,
            receive_buffer: at(PAGE + send_len),
            receive_wqes,
            receive_stride,
            register: at(REGISTER_AT),
            blueflame_size: if self.core.config.blueflame { HALF as u32 } else { 0 },
        };
        let QpRequest { send_cq, receive_cq, .. } = *request;
        let owner =
            Attachment { kind, domain: 0, user_index: 0, send_cq, receive_cq, registers: 1 };
        // SAFETY: the layout lies within `memory`, which the QP owns.
        self.add_qp(unsafe { Qp::new(&layout, &owner, Some(memory)) });
        Ok(layout)
    }

    /// Creates a CQ on the layout's memory, and returns its number; the layout's is ignored.
    ///
    /// # Safety
    /// The memory stays valid until the CQ is destroyed or the card is last stepped.
    pub unsafe fn attach_cq(&mut self, layout: &CqLayout) -> Result<u32, Error> {
        self.begin_command()?;
        check_cq(layout.cqe_count, layout.cqe_size)?;
        check_alignment(&[layout.buffer.addr().get(), layout.uar.addr().get()], 64)?;
        check_alignment(&[layout.record.addr().get()], 8)?;
        let layout = CqLayout { number: self.next_cq, ..*layout };
        // SAFETY: the layout is checked, and the caller vouches for its memory.
        let cq = unsafe { Cq::new(&layout, None, self.core.config.concurrent) };
        if !cq.is_invalidated() {
            return Err(Error::Invalid("a new completion queue's entries must be marked invalid"));
        }
        self.core.cqs.push(cq);
        self.next_cq += 1;
        Ok(layout.number)
    }

    /// Creates a QP in RESET on the layout's memory, and returns its number; the layout's is ignored.
    ///
    /// # Safety
    /// The memory stays valid until the QP is destroyed or the card is last stepped.
    pub unsafe fn attach_qp(
        &mut self,
        layout: &QpLayout,
        owner: &Attachment,
    ) -> Result<u32, Error> {
        self.begin_command()?;
        self.cq_index(owner.send_cq).and(self.cq_index(owner.receive_cq))?;
        check_qp(layout.send_blocks, layout.receive_wqes, layout.receive_stride)?;
        let rings = [layout.send_buffer, layout.receive_buffer, layout.register];
        check_alignment(&rings.map(|ring| ring.addr().get()), 64)?;
        check_alignment(&[layout.record.addr().get()], 8)?;
        if !matches!(owner.registers, 1 | 2) {
            return Err(Error::Invalid("a doorbell page has two send registers"));
        }
        let layout = QpLayout { number: self.unused_qp_number()?, ..*layout };
        // SAFETY: the layout is checked, and the caller vouches for its memory.
        self.add_qp(unsafe { Qp::new(&layout, owner, None) });
        Ok(layout.number)
    }

    /// Creates a striding receive queue, as a raw QP in RESET that cannot send. Returns its number.
    ///
    /// # Safety
    /// As for [`attach_qp`](Self::attach_qp).
    pub unsafe fn attach_striding_queue(
        &mut self,
        layout: &StridingLayout,
        domain: u32,
        cq: u32,
    ) -> Result<u32, Error> {
        let strides = Strides::new(layout)?;
        let (memory, at) = allocate(0)?;
        let layout = QpLayout {
            number: 0,
            record: layout.record,
            send_buffer: at(0),
            send_blocks: 0,
            receive_buffer: layout.buffer,
            receive_wqes: layout.wqes,
            receive_stride: layout.wqe_size,
            register: at(REGISTER_AT),
            blueflame_size: 0,
        };
        let owner = Attachment {
            kind: QpKind::RawPacket,
            domain,
            user_index: 0,
            send_cq: cq,
            receive_cq: cq,
            registers: 1,
        };
        // SAFETY: the caller vouches for the queue, and the QP gets the rest of the memory below.
        let number = unsafe { self.attach_qp(&layout, &owner) }?;
        let qp = self.qp_mut(number)?;
        (qp.strides, qp._memory) = (Some(strides), Some(memory));
        Ok(number)
    }

    /// Moves a QP to `state`, if its present state leads there.
    pub fn modify_qp(&mut self, number: u32, state: QpState) -> Result<(), Error> {
        self.begin_command()?;
        let qp = self.qp_mut(number)?;
        qp.check_transition(state)?;
        qp.enter(state);
        Ok(())
    }

    /// A QP's state, which an error completion changes too.
    pub fn qp_state(&self, number: u32) -> Option<QpState> {
        self.qps.iter().find(|qp| qp.number == number).map(|qp| qp.state)
    }

    /// Which of a QP's queues are in the error state.
    pub fn failed_halves(&self, number: u32) -> Option<Halves> {
        self.qps.iter().find(|qp| qp.number == number).map(|qp| qp.failed)
    }

    /// How many frames a QP's receive queue can hold.
    pub fn receive_wqes(&self, number: u32) -> Option<usize> {
        self.qps
            .iter()
            .find(|qp| qp.number == number)
            .map(|qp| qp.receive_wqes as usize * qp.strides.map_or(1, |it| it.per_wqe))
    }

    /// Limits the rate of a QP in RTS; `None` lifts the limit, as leaving RTS does.
    pub fn set_rate_limit(&mut self, number: u32, limit: Option<Pacing>) -> Result<(), Error> {
        self.begin_command()?;
        if !self.core.config.pacing {
            return Err(Error::Unsupported("rate limits"));
        }
        let qp = self.qp_mut(number)?;
        if qp.state != QpState::ReadyToSend {
            return Err(Error::Invalid("only a QP in RTS takes a rate limit"));
        }
        if limit.is_some_and(|limit| limit.kilobits_per_second == 0 && limit != Pacing::default()) {
            return Err(Error::Invalid("a burst or packet size needs a rate"));
        }
        qp.pacer = limit.filter(|limit| limit.kilobits_per_second != 0).map(Pacer::new);
        self.core.counters.rate_changes += 1;
        Ok(())
    }

    /// Destroys a QP that no rule names, and frees its memory.
    pub fn destroy_qp(&mut self, number: u32) -> Result<(), Error> {
        self.qp_mut(number)?;
        if self.steering.directs_to(number) {
            return Err(Error::Busy("queue pair"));
        }
        self.qps.retain(|qp| qp.number != number);
        Ok(())
    }

    /// Registers memory, and returns its key.
    ///
    /// # Safety
    /// The memory stays valid for `access` until it is deregistered or the card is last stepped.
    pub unsafe fn register(&mut self, memory: NonNull<[u8]>, access: Access) -> Result<u32, Error> {
        let address = memory.addr().get() as u64;
        // SAFETY: the caller's promise.
        unsafe { self.register_in(0, memory, address, access) }
    }

    /// Registers memory in a protection domain, under the address that WQEs will use for it.
    ///
    /// # Safety
    /// As for [`register`](Self::register).
    pub unsafe fn register_in(
        &mut self,
        domain: u32,
        memory: NonNull<[u8]>,
        address: u64,
        access: Access,
    ) -> Result<u32, Error> {
        self.begin_command()?;
        if access.allows(Access::REMOTE_WRITE) && !access.allows(Access::LOCAL_WRITE) {
            return Err(Error::Invalid("remote write access needs local write access"));
        }
        // SAFETY: the caller's promise.
        Ok(unsafe { self.core.regions.insert(Region { memory, address, domain, access }) })
    }

    /// Forgets a region. A WQE that still names it fails when it executes.
    pub fn deregister(&mut self, key: u32) -> Result<(), Error> {
        self.core.regions.remove(key).ok_or(Error::Unknown("memory key"))
    }

    /// Directs frames to a QP. The rule is in force when the call returns.
    pub fn create_rule(&mut self, qp: u32, rule: Rule) -> Result<RuleId, Error> {
        self.begin_command()?;
        self.qp_mut(qp)?;
        let rule = self.steering.admit(qp, rule)?;
        if !self.steering.has(&rule.matches) {
            self.port.steer(&rule.matches, rule.delivery).map_err(port_error)?;
        }
        Ok(self.steering.insert(qp, rule))
    }

    /// Removes a rule. Frames that arrived before the call still reach its QP.
    pub fn destroy_rule(&mut self, id: RuleId) -> Result<(), Error> {
        self.drain_port();
        let rule = self.steering.retire(id, Clock::exact()).ok_or(Error::Unknown("flow rule"))?;
        let released = if self.steering.has(&rule.matches) {
            Ok(())
        } else {
            self.port.unsteer(&rule.matches)
        };
        self.drain_port();
        self.forget_retired_rules();
        released.map_err(port_error)
    }

    /// Takes every frame that has arrived, as far as there are receive WQEs for them.
    pub fn drain_port(&mut self) {
        const MOST_STEPS: usize = 1 << 12;
        (0..MOST_STEPS).all(|_| self.receive());
    }

    pub(crate) fn forget_retired_rules(&mut self) {
        if self.port.peek().is_none() {
            self.steering.sweep(Clock::exact().saturating_sub(self.port.lateness_micros()));
        }
    }

    fn begin_command(&mut self) -> Result<(), Error> {
        let faults = &mut self.core.faults;
        let chosen = faults.commands_until_failure == Some(0);
        faults.commands_until_failure =
            faults.commands_until_failure.and_then(|n| n.checked_sub(1));
        if chosen || faults.fatal { Err(Error::Failed) } else { Ok(()) }
    }

    /// A QP number's upper half is the card's place on the fabric, by which packets find it.
    fn unused_qp_number(&mut self) -> Result<u32, Error> {
        const FIRST: u32 = 0x106;
        const COUNT: u32 = (1 << PLACE_SHIFT) - 1 - FIRST;
        for _ in 0..COUNT {
            let number = self.fabric.place() << PLACE_SHIFT | (FIRST + self.next_qp);
            self.next_qp = (self.next_qp + 1) % COUNT;
            if self.qp_state(number).is_none() {
                return Ok(number);
            }
        }
        Err(Errno::NOMEM.into())
    }

    fn add_qp(&mut self, mut qp: Qp) {
        for other in &mut self.qps {
            if other.register.address == qp.register.address {
                (other.register.shared, qp.register.shared) = (true, true);
            }
        }
        qp.register.reset();
        self.qps.push(qp);
    }

    pub(crate) fn qp_mut(&mut self, number: u32) -> Result<&mut Qp, Error> {
        self.qps.iter_mut().find(|qp| qp.number == number).ok_or(Error::Unknown("queue pair"))
    }

    fn cq_index(&self, number: u32) -> Result<usize, Error> {
        let index = self.core.cqs.iter().position(|cq| cq.number == number);
        index.ok_or(Error::Unknown("completion queue"))
    }
}

fn check_cq(count: u32, size: u32) -> Result<(), Error> {
    if !count.is_power_of_two() || count > LARGEST_COMPLETION_QUEUE {
        return Err(Error::Invalid("a completion queue has a power of two entries, at most 2^22"));
    }
    if !matches!(size, 64 | 128) {
        return Err(Error::Invalid("a CQE has 64 or 128 bytes"));
    }
    Ok(())
}

fn check_qp(send_blocks: u32, receive_wqes: u32, stride: u32) -> Result<(), Error> {
    let fits = |count: u32| count.count_ones() <= 1 && count <= LARGEST_WORK_QUEUE;
    if !fits(send_blocks) || !fits(receive_wqes) {
        return Err(Error::Invalid("a work queue has a power of two entries, at most 32768"));
    }
    let segments = stride / SEGMENT as u32;
    if !stride.is_power_of_two() || !(1..=MOST_RECEIVE_SEGMENTS).contains(&segments) {
        return Err(Error::Invalid("a receive WQE has a power of two segments, at most 32"));
    }
    Ok(())
}

fn check_alignment(addresses: &[usize], alignment: usize) -> Result<(), Error> {
    if addresses.iter().any(|address| address % alignment != 0) {
        return Err(Error::Invalid("a queue is aligned to 64 bytes, and a doorbell record to 8"));
    }
    Ok(())
}

/// Maps a doorbell page and `len` bytes of queue, and gives a way to address them.
fn allocate(len: usize) -> Result<(Mapping, impl Fn(usize) -> NonNull<u8>), Error> {
    let memory = Mapping::anonymous(PAGE + len, MapFlags::POPULATE)?;
    let start = memory.memory().cast::<u8>();
    Ok((memory, move |offset| start.map_addr(|address| address.saturating_add(offset))))
}

fn port_error(error: std::io::Error) -> Error {
    tracing::warn!(%error, "the model's port refused a change of rules");
    Error::System(Errno::from_io_error(&error).unwrap_or(Errno::IO))
}
