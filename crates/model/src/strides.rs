//! Striding receive queues, as `mlx5e_handle_rx_cqe_mpwrq` in Linux and `mlx5_rx_burst_mprq` in
//! DPDK read them.

use std::ptr::NonNull;

use crate::card::Core;
use crate::cq::{Completion, opcode};
use crate::error::syndrome;
use crate::qp::Qp;
use crate::wqe::{self, SEGMENT};
use crate::{Access, Error, Halves, Violation};

const FILLER: u32 = 1 << 31;

/// A striding queue's memory and shape.
#[derive(Clone, Copy, Debug)]
pub struct StridingLayout {
    /// The WQEs.
    pub buffer: NonNull<u8>,
    /// The doorbell record, whose first word counts WQEs.
    pub record: NonNull<u32>,
    /// How many WQEs there are.
    pub wqes: u32,
    /// The size of each.
    pub wqe_size: u32,
    /// The logarithm of a stride's size.
    pub log_stride: u32,
    /// The logarithm of the number of strides in a WQE.
    pub log_strides: u32,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Strides {
    size: usize,
    pub(crate) per_wqe: usize,
    /// How many of the next WQE's are used.
    pub(crate) used: usize,
}

impl Strides {
    /// The limits are those of `prepare_user_rq` in Linux.
    pub(crate) fn new(layout: &StridingLayout) -> Result<Self, Error> {
        if !(6..=13).contains(&layout.log_stride) || !(9..=16).contains(&layout.log_strides) {
            return Err(Error::Invalid(
                "a stride has 2^6 to 2^13 bytes, and a WQE 2^9 to 2^16 strides",
            ));
        } else if layout.wqe_size as usize != 2 * SEGMENT {
            return Err(Error::Invalid("a striding WQE has a link and one pointer"));
        }
        Ok(Self { size: 1 << layout.log_stride, per_wqe: 1 << layout.log_strides, used: 0 })
    }

    fn needed_for(self, len: usize) -> usize {
        len.div_ceil(self.size)
    }

    fn left(self) -> usize {
        self.per_wqe - self.used
    }
}

impl Qp {
    /// Whether a frame of `len` bytes would find a WQE.
    #[inline]
    pub(crate) fn has_room(&self, len: usize) -> bool {
        let skipped = self.strides.is_some_and(|it| it.needed_for(len) > it.left());
        self.receives_posted() > u32::from(skipped)
    }
}

impl Core {
    /// Receives a frame into the next strides. It may not run on into another WQE.
    #[cold]
    pub(crate) fn deliver_in_strides(&mut self, qp: &mut Qp, frame: &[u8], completion: Completion) {
        let Some(strides) = qp.strides.filter(|_| qp.has_room(frame.len())) else {
            return self.counters.out_of_buffer += 1;
        };
        let needed = strides.needed_for(frame.len());
        if needed > strides.left() {
            let filler = Completion {
                opcode: opcode::RECEIVED,
                byte_count: FILLER,
                ..Completion::default()
            };
            self.use_strides(qp, strides.left(), filler);
        }
        let written = self.faults.receive_error.take().map_or_else(
            || {
                self.write_strides(qp, frame).map_err(|violation| {
                    self.record_violation(violation);
                    violation.syndrome()
                })
            },
            Err,
        );
        match written {
            Ok(()) => {
                self.counters.frames_received += 1;
                self.use_strides(
                    qp,
                    needed,
                    Completion { byte_count: frame.len() as u32, ..completion },
                );
            }
            Err(syndrome) if syndrome::stops_receiving(syndrome) => {
                self.fail_receive(qp, syndrome);
                qp.fail(Halves::RECEIVE);
                self.flush_receives(qp);
            }
            Err(syndrome) => {
                let failed =
                    Completion { opcode: opcode::RECEIVE_ERROR, syndrome, ..Completion::default() };
                self.use_strides(qp, needed, failed);
            }
        }
    }

    fn write_strides(&self, qp: &Qp, frame: &[u8]) -> Result<(), Violation> {
        let Strides { size, per_wqe, used } = qp.strides.ok_or(Violation::Size)?;
        let start = usize::from(qp.received) * qp.receive_stride;
        let target = wqe::pointer(&qp.receive_ring.load::<SEGMENT>(start + SEGMENT));
        if qp.receives_posted() > qp.receive_wqes {
            return Err(Violation::QueueOverrun);
        } else if qp.receive_ring.load::<SEGMENT>(start) != [0; SEGMENT] {
            return Err(Violation::Reserved);
        } else if target.len != size * per_wqe {
            return Err(Violation::Size);
        }
        self.regions
            .write((qp.domain, Access::LOCAL_WRITE), target.after(&mut (used * size)), frame)
            .map(drop)
    }

    fn use_strides(&mut self, qp: &mut Qp, count: usize, completion: Completion) {
        let Some(strides) = &mut qp.strides else { return };
        let (counter, wqe_id) = (strides.used as u16, qp.received);
        strides.used = (strides.used + count) % strides.per_wqe;
        qp.received = wqe_id.wrapping_add((strides.used == 0).into());
        let byte_count = completion.byte_count | (count as u32) << 16;
        self.complete(qp, qp.receive_cq, Completion { counter, wqe_id, byte_count, ..completion });
    }
}
