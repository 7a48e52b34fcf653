//! What a context has created, by handle.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use shunt_model::{QpKind, RuleId};
use shunt_sys::{Errno, Result};

use crate::verbs::{FlowGroup, Matcher};

/// Makes a protection domain's number differ from its handle, as it does on a card.
pub(crate) const DOMAIN_NUMBER_OFFSET: u32 = 0x100;

#[derive(Clone, Copy)]
pub(crate) struct Cq {
    pub(crate) number: u32,
    /// What its events carry; `None` for one made with DevX.
    pub(crate) user_handle: Option<u64>,
    /// The inode of its completion channel.
    pub(crate) channel: Option<u64>,
    /// The interrupt that its events use.
    pub(crate) vector: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Qp {
    pub(crate) number: u32,
    pub(crate) kind: QpKind,
    /// What its events carry; `None` for one made with DevX.
    pub(crate) user_handle: Option<u64>,
    /// `ibv_qp_cap`.
    pub(crate) limits: [u32; 5],
    pub(crate) lag_port: u8,
    /// Whether the kernel has asked for its state since it last changed that.
    pub(crate) was_queried: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum Object {
    Domain,
    Region {
        key: u32,
        len: u64,
    },
    Cq(Cq),
    Qp(Qp),
    /// A rule that no frame can match is not given to the card.
    Flow(Option<RuleId>, FlowGroup),
    Matcher(Matcher),
    /// A striding receive queue, a table of that one queue, and a QP that leads to such a table.
    /// Each has the queue's number on the card.
    ReceiveQueue(u32),
    QueueTable(u32),
    RssQp(u32),
    DeviceMemory {
        offset: usize,
        len: usize,
    },
    AddressHandle,
    Uar(u32),
    Umem(NonNull<[u8]>),
}

/// Objects, each with the handles of those that must outlive it.
#[derive(Default)]
pub(crate) struct Objects {
    table: BTreeMap<u32, (Object, Vec<u32>)>,
    last_handle: u32,
}

impl Objects {
    pub(crate) fn insert(&mut self, object: Object, uses: &[u32]) -> u32 {
        self.last_handle += 1;
        self.table.insert(self.last_handle, (object, uses.to_vec()));
        self.last_handle
    }

    /// Removes an object that `is_kind` and that no other uses.
    pub(crate) fn remove(&mut self, handle: u32, is_kind: fn(&Object) -> bool) -> Result<Object> {
        let object = self.get(handle).filter(is_kind).ok_or(Errno::INVAL)?;
        let is_used = || self.table.values().any(|(_, uses)| uses.contains(&handle));
        if !matches!(object, Object::Flow(..)) && is_used() {
            return Err(Errno::BUSY);
        }
        self.table.remove(&handle);
        Ok(object)
    }

    pub(crate) fn get(&self, handle: u32) -> Option<Object> {
        self.table.get(&handle).map(|(object, _)| *object)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Object> {
        self.table.values().map(|(object, _)| object)
    }

    pub(crate) fn count(&self) -> usize {
        self.table.len()
    }

    /// A protection domain's number.
    pub(crate) fn domain(&self, handle: u32) -> Result<u32> {
        let exists = matches!(self.get(handle), Some(Object::Domain));
        exists.then(|| handle + DOMAIN_NUMBER_OFFSET).ok_or(Errno::INVAL)
    }

    pub(crate) fn cq(&self, handle: u32) -> Result<Cq> {
        if let Some(Object::Cq(cq)) = self.get(handle) { Ok(cq) } else { Err(Errno::INVAL) }
    }

    /// The CQ with this number, and its handle.
    pub(crate) fn numbered_cq(&self, number: u32) -> Option<(u32, Cq)> {
        self.table.iter().find_map(|(handle, (object, _))| match object {
            Object::Cq(cq) if cq.number == number => Some((*handle, *cq)),
            _ => None,
        })
    }

    /// The number and the kind of what a flow rule for the QP with this handle leads to.
    pub(crate) fn destination(&self, handle: u32) -> Result<(u32, QpKind)> {
        match self.get(handle) {
            Some(Object::Qp(qp)) => Ok((qp.number, qp.kind)),
            Some(Object::RssQp(number)) => Ok((number, QpKind::RawPacket)),
            _ => Err(Errno::INVAL),
        }
    }

    pub(crate) fn qp(&mut self, handle: u32) -> Result<&mut Qp> {
        match self.table.get_mut(&handle) {
            Some((Object::Qp(qp), _)) => Ok(qp),
            _ => Err(Errno::INVAL),
        }
    }
}
