//! Queues in memory that someone else allocated, as a kernel driver is given them.

use crate::commands::{check_cq, check_qp};
use crate::cq::Cq;
use crate::qp::Qp;
use crate::{Card, CqLayout, Error, QpKind, QpLayout};

/// What a QP is, besides its memory.
#[derive(Clone, Copy, Debug)]
pub struct Attachment {
    /// What it carries.
    pub kind: QpKind,
    /// The protection domain whose regions it may use.
    pub domain: u32,
    /// What its completions carry as their user index.
    pub user_index: u32,
    /// The number of the CQ for sends.
    pub send_cq: u32,
    /// The number of the CQ for receives.
    pub receive_cq: u32,
    /// 1, or 2 if its register is either the layout's or the one after it.
    pub registers: usize,
}

impl Card {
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
}

fn check_alignment(addresses: &[usize], alignment: usize) -> Result<(), Error> {
    if addresses.iter().any(|address| address % alignment != 0) {
        return Err(Error::Invalid("a queue is aligned to 64 bytes, and a doorbell record to 8"));
    }
    Ok(())
}
