//! The send register: noticing doorbells, and comparing BlueFlame copies with the queue.
//!
//! Memory cannot report a write. So each half of the register, past its first 8 bytes, is filled
//! with a pattern, and a word that differs from the pattern has been written since.

use std::ptr::NonNull;
use std::sync::atomic::{Ordering, fence};

use crate::memory::Window;
use crate::qp::{Qp, SEND_RECORD};
use crate::wqe::{BLOCK, Control, SEGMENT};
use crate::{QpState, Violation};

/// The size of each half of a register.
pub(crate) const HALF: usize = 256;
const UNWRITTEN: u64 = 0xa5a5_a5a5_a5a5_a5a5;

#[derive(Debug)]
pub(crate) struct Register {
    /// Whether another QP uses the same register. Then only the doorbell record can be trusted.
    pub(crate) shared: bool,
    pub(crate) address: usize,
    window: Window,
    blueflame: bool,
    last_half: Option<usize>,
    /// The half that rang last, until it has been compared with the queue.
    unchecked: Option<usize>,
    /// A half that is known to hold the pattern, and the send counter at which it did.
    clean: Option<(usize, u16)>,
}

impl Register {
    /// # Safety
    /// `count` registers at `start`, one or two, stay valid while this one lives.
    pub(crate) unsafe fn new(start: NonNull<u8>, count: usize, blueflame: bool) -> Self {
        // SAFETY: the caller vouches for the memory.
        let window = unsafe { Window::new(start, count * 2 * HALF) };
        let address = start.addr().get();
        Self {
            shared: false,
            address,
            window,
            blueflame,
            last_half: None,
            unchecked: None,
            clean: None,
        }
    }

    pub(crate) fn reset(&mut self) {
        if !self.shared {
            (0..self.window.len()).step_by(HALF).for_each(|half| self.clear(half, HALF));
        }
        (self.last_half, self.clean) = (None, Some((0, 0)));
    }

    /// Clears the start of a half that the driver is not writing.
    #[inline]
    fn clear(&self, half: usize, len: usize) {
        const PATTERN: [u8; BLOCK] = [UNWRITTEN as u8; BLOCK];
        (0..len.div_ceil(BLOCK)).for_each(|block| self.window.store(half + block * BLOCK, PATTERN));
        self.window.store64(half, 0);
    }
}

/// What a look at the register found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rang {
    No,
    Doorbell,
    BlueFlame,
}

impl Qp {
    /// Whether there is nothing to execute and nothing to flush.
    #[inline]
    pub(crate) fn is_idle(&self) -> bool {
        self.send_record() == self.executed && self.state != QpState::Error
    }

    /// Advances `rung` over the WQEs that both the record and the register announce.
    #[inline]
    pub(crate) fn take_doorbell(&mut self, concurrent: bool) -> Rang {
        let record = self.send_record();
        if record == self.rung {
            return Rang::No;
        }
        let before = self.rung;
        let checked =
            if usize::from(record.wrapping_sub(self.executed)) > self.send_ring.len() / BLOCK {
                self.rung = record;
                Err(Violation::QueueOverrun)
            } else if self.register.shared {
                self.rung = record;
                Ok(Rang::Doorbell)
            } else if let Some((half, control)) = self.latest_doorbell(record) {
                let blocks = control.blocks().min(record.wrapping_sub(control.index));
                self.rung = control.index.wrapping_add(blocks);
                if concurrent {
                    self.compare_racing(half, control, before)
                } else {
                    self.register.unchecked = Some(half);
                    let copied = self.register.window.load64(half + 8) != UNWRITTEN;
                    Ok(if copied { Rang::BlueFlame } else { Rang::Doorbell })
                }
            } else {
                Ok(Rang::No)
            };
        checked.unwrap_or_else(|violation| {
            self.bad_doorbell = Some(violation);
            Rang::Doorbell
        })
    }

    #[inline]
    fn send_record(&self) -> u16 {
        self.record.load32(SEND_RECORD) as u16
    }

    #[inline]
    fn latest_doorbell(&self, record: u16) -> Option<(usize, Control)> {
        let (window, mut latest) = (self.register.window, None);
        let (mut least, beyond) = (0, record.wrapping_sub(self.rung));
        for half in (0..window.len() / HALF).map(|index| index * HALF) {
            let word = window.load64(half);
            let distance = Control::decode(word).index.wrapping_sub(self.rung);
            if word != 0 && (least..beyond).contains(&distance) {
                (least, latest) = (distance, Some((half, word)));
            }
        }
        latest.map(|(half, word)| (half, Control::decode(word)))
    }

    #[inline]
    fn queued_word(&self, control: Control, offset: usize) -> u64 {
        self.send_ring.load64(usize::from(control.index) * BLOCK + offset)
    }

    /// Compares the latest doorbell with the queue, unless that has been done. The check runs after
    /// the first frame has left, so that it adds no latency. A real card would also send a wrong
    /// copy.
    ///
    /// The driver is not running now, so the register holds either 8 bytes or the whole WQE.
    #[inline]
    pub(crate) fn check_register(&mut self) -> Result<(), Violation> {
        let Some(half) = self.register.unchecked.take() else { return Ok(()) };
        let register = self.register.window;
        let control = Control::decode(register.load64(half));
        let repeated = self.register.last_half.replace(half) == Some(half);
        let copied = register.load64(half + 8) != UNWRITTEN;
        let len = if copied { control.segments * SEGMENT } else { 0 };
        let (queue, start) = (self.send_ring, usize::from(control.index) * BLOCK);
        let differs = |at| register.load::<SEGMENT>(half + at) != queue.load(start + at);
        let equal = register.load64(half) == self.queued_word(control, 0)
            && !(0..len.min(HALF) / SEGMENT).any(|segment| differs(segment * SEGMENT));
        self.register.clear(half, if copied { len.clamp(BLOCK, HALF) } else { 0 });
        if copied && (repeated || len > HALF || !self.register.blueflame) {
            return Err(Violation::BlueFlame);
        }
        if equal { Ok(()) } else { Err(Violation::Doorbell) }
    }

    /// The driver may be writing the register now. So a BlueFlame copy is checked only if it is the
    /// sole write since its half was cleared, and each word must be either right or still
    /// unwritten.
    fn compare_racing(
        &mut self,
        half: usize,
        control: Control,
        before: u16,
    ) -> Result<Rang, Violation> {
        let (mut copied, mut equal) = (false, true);
        for word in (8..(control.segments * SEGMENT).min(HALF)).step_by(8) {
            let value = self.register.window.load64(half + word);
            copied |= value != UNWRITTEN;
            equal &= value == UNWRITTEN || value == self.queued_word(control, word);
        }
        let sole = self.register.clean == Some((half, before)) && control.index == before;
        (8..HALF)
            .step_by(8)
            .for_each(|word| self.register.window.store64((half ^ HALF) + word, UNWRITTEN));
        fence(Ordering::SeqCst);
        let undisturbed = self.send_record() == self.rung;
        self.register.clean = undisturbed.then_some((half ^ HALF, self.rung));
        match (sole && undisturbed && copied, equal) {
            (false, _) => Ok(Rang::Doorbell),
            (true, true) => Ok(Rang::BlueFlame),
            (true, false) => Err(Violation::Doorbell),
        }
    }
}
