//! CREATE_CQ and CREATE_QP. Each queue has a umem, with its doorbell record after the ring.

use shunt_cq_mgr::{CompletionMemory, CompletionQueue};
use shunt_mlx5::cqe::Cqe;
use shunt_mlx5::devx::{Command, MIGRATED, Opcode, cq, input, qp};
use shunt_mlx5::wqe::{BLOCK, DataSegment, InlineSegment, SEGMENT};
use shunt_qp_mgr::{ReceiveMemory, ReceiveQueue, SendMemory, SendPolicy, SendQueue};
use shunt_verbs::devx::{DoorbellPage, Object, QueueMemory};

use super::{Card, Doorbell, Queues};
use crate::connection::INLINE;
use crate::{Adapter, Error, Result};

/// A doorbell record has a cache line to itself.
const RECORD_LEN: usize = 64;
/// What precedes inline data in an RDMA WRITE: the control and remote segments, and a length.
const WRITE_HEAD: usize = 2 * SEGMENT + size_of::<InlineSegment>();
/// The send ring follows the receive ring, which must therefore fill a block.
const FEWEST_RECEIVES: u32 = (BLOCK / SEGMENT) as u32;

/// The sizes and options of a queue pair.
pub(super) struct Shape<'a> {
    /// Outstanding WQEs.
    pub(super) sends: u32,
    pub(super) signal_every: u32,
    /// The buffer for each receive WQE. There are none, or a power of two.
    pub(super) receives: &'a [DataSegment],
    pub(super) doorbell: Option<Doorbell>,
    pub(super) isolated_vl: bool,
}

/// A completion queue. Fields drop in order.
#[derive(Debug)]
pub(super) struct Completions {
    pub(super) queue: CompletionQueue,
    object: Object,
    _memory: QueueMemory,
}

impl Completions {
    /// # Safety
    /// `page` outlasts the result.
    unsafe fn new(card: &Card, page: &DoorbellPage, entries: u32) -> Result<Self> {
        let ring_len = entries as usize * size_of::<Cqe>();
        let memory = QueueMemory::new(&card.firmware, ring_len + RECORD_LEN)?;
        let ring = memory.start();
        for entry in (0..ring_len).step_by(size_of::<Cqe>()) {
            // SAFETY: the byte is in the ring, which the card does not know yet.
            unsafe { ring.add(entry + Cqe::OWNERSHIP_BYTE).write(Cqe::FRESH) };
        }
        let fields = [
            (input::CQ_UMEM_ID, memory.id()),
            (cq::LOG_CQ_SIZE, entries.ilog2()),
            (cq::LOG_PAGE_SIZE, log_page_size()),
            (cq::DBR_UMEM_ID, memory.id()),
            (cq::DBR_ADDR, ring_len as u32),
            (cq::UAR_PAGE, page.id),
            (cq::C_EQN, card.firmware.event_queue()?),
        ];
        let object = Object::new(&card.firmware, &Command::new(Opcode::CreateCq, &fields)?)?;
        // SAFETY: this is what the card was told, and the memory is kept with the queue.
        let queue = unsafe {
            CompletionQueue::new(CompletionMemory {
                ring,
                entries,
                entry_size: size_of::<Cqe>() as u32,
                record: ring.add(ring_len).cast(),
                page: page.start,
                number: object.number(),
            })
        }?;
        Ok(Self { queue, object, _memory: memory })
    }
}

impl Queues {
    pub(super) fn new(adapter: &Adapter, card: &Card, shape: &Shape<'_>) -> Result<Self> {
        let inline = INLINE.min((card.largest_wqe as usize).saturating_sub(WRITE_HEAD));
        let blocks = send_blocks(shape.sends, inline);
        let receives = (shape.receives.len() as u32).max(FEWEST_RECEIVES);
        let (needed, most) = (blocks.max(receives), card.largest_queue);
        if needed > most {
            let message = format!("that needs a queue of {needed}, and the card's limit is {most}");
            return Err(Error::Unsuitable(message));
        }
        let (page, doorbell) = doorbell_page(card, shape.doorbell)?;
        // SAFETY: the page is dropped last, both here and in `Self`.
        let (sent, received) = unsafe {
            (Completions::new(card, &page, blocks)?, Completions::new(card, &page, receives)?)
        };
        let send_offset = receives as usize * SEGMENT;
        let record_offset = send_offset + blocks as usize * BLOCK;
        let memory = QueueMemory::new(&card.firmware, record_offset + RECORD_LEN)?;
        let fields = [
            (input::WQ_UMEM_ID, memory.id()),
            (qp::PM_STATE, MIGRATED),
            (qp::PD, adapter.domain.number()?),
            (qp::LOG_SQ_SIZE, blocks.ilog2()),
            (qp::LOG_RQ_SIZE, receives.ilog2()),
            (qp::LOG_PAGE_SIZE, log_page_size()),
            (qp::DBR_UMEM_ID, memory.id()),
            (qp::DBR_ADDR, record_offset as u32),
            (qp::UAR_PAGE, page.id),
            (qp::CQN_SND, sent.object.number()),
            (qp::CQN_RCV, received.object.number()),
            (qp::TS_FORMAT, card.timestamp_format),
            (qp::ISOLATE_VL_TC, shape.isolated_vl.into()),
        ];
        let pair = Object::new(&card.firmware, &Command::new(Opcode::CreateQp, &fields)?)?;

        let start = memory.start();
        // SAFETY: both offsets are within the memory.
        let (send_ring, record) =
            unsafe { (start.add(send_offset), start.add(record_offset).cast()) };
        let send = SendMemory {
            ring: send_ring,
            blocks,
            record,
            register: page.register,
            blueflame_size: if doorbell == Doorbell::Cached { card.blueflame_size } else { 0 },
            number: pair.number(),
        };
        let policy = SendPolicy {
            multi_packet: false,
            signal_every: shape.signal_every,
            blueflame: true,
            completion_entries: blocks,
        };
        let receive =
            ReceiveMemory { ring: start, entries: receives, stride: SEGMENT as u32, record };
        let buffer = |slot| shape.receives.get(slot as usize).copied().unwrap_or(DataSegment::END);
        // SAFETY: this is what the card was told, and the memory and the page are kept with the
        // queues. The receive buffers are registered, so the card checks them.
        let (send, receive) =
            unsafe { (SendQueue::new(send, policy)?, ReceiveQueue::new(receive, buffer)?) };
        Ok(Self {
            send,
            receive,
            inline,
            doorbell,
            log_largest_message: card.log_largest_message,
            pair,
            _memory: memory,
            sent,
            received,
            _page: page,
            _domain: adapter.domain.clone(),
        })
    }
}

/// Room for `wqes` of the longest kind, and for the NOP that [`SendQueue`] reserves.
fn send_blocks(wqes: u32, inline: usize) -> u32 {
    let longest = (WRITE_HEAD + inline).div_ceil(BLOCK) as u32;
    let blocks = wqes.saturating_mul(longest).saturating_add(1).max(SendQueue::FEWEST_BLOCKS);
    blocks.checked_next_power_of_two().unwrap_or(u32::MAX)
}

/// A page of the wanted kind. By default it is a cached one, if the host has any.
fn doorbell_page(card: &Card, wanted: Option<Doorbell>) -> Result<(DoorbellPage, Doorbell)> {
    let map = |kind| Ok((DoorbellPage::new(&card.firmware, kind == Doorbell::Cached)?, kind));
    wanted.map_or_else(|| map(Doorbell::Cached).or_else(|_| map(Doorbell::Uncached)), map)
}

/// The base-2 logarithm of the page size in units of 4 KiB, as the firmware takes it.
fn log_page_size() -> u32 {
    (rustix::param::page_size() / 4096).ilog2()
}
