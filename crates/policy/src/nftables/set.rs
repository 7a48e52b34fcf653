//! Sets and maps.

use std::sync::Arc;

use shunt_netlink::message::{self, Attributes, NLM_F_DUMP, NetfilterHeader, Request};
use shunt_netlink::socket::Socket;
use shunt_sys::{Errno, Result};

use super::expression::{NFTA_DATA_VALUE, NFTA_EXPR_NAME, is_inert, verdict};
use super::{NFT_MSG_GETSET, NFT_MSG_GETSETELEM, TableName};
use crate::rules::{Name, Verdict};

/// A set's name has this number both in its own messages and in those about its elements.
pub(super) const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_FLAGS: u16 = 3;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_DATA_LEN: u16 = 7;
const NFTA_SET_OBJ_TYPE: u16 = 15;
const NFT_SET_ANONYMOUS: u32 = 0x01;
const NFT_SET_INTERVAL: u32 = 0x04;
const NFT_SET_TIMEOUT: u32 = 0x10;
const NFT_SET_EVAL: u32 = 0x20;

const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_EXPR: u16 = 7;
const NFTA_SET_ELEM_EXPRESSIONS: u16 = 11;
const NFT_SET_ELEM_INTERVAL_END: u32 = 1;
const NFT_SET_ELEM_CATCHALL: u32 = 2;

/// The longest listing that is kept, in netlink's bytes: about 500 addresses.
const LISTING_LIMIT: usize = 8192;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct SetName {
    table: TableName,
    set: Name,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Set {
    pub(crate) name: Arc<SetName>,
    flags: u32,
    pub(super) key_len: usize,
    pub(super) data_len: usize,
    pub(super) object_type: Option<u32>,
    /// The elements of a small set that changes only with an announcement.
    pub(crate) listing: Option<Vec<Element>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Element {
    /// `None` for the catch-all element. For an interval it is the start.
    pub(crate) key: Option<Vec<u8>>,
    pub(crate) data: Vec<u8>,
    pub(crate) verdict: Option<Verdict>,
    /// Whether it has a limit or a quota of its own, so that it matches only some packets.
    pub(crate) is_limited: bool,
}

impl Set {
    pub(super) fn read(netfilter: &mut Socket, table: &TableName, set: &[u8]) -> Result<Self> {
        let name = Arc::new(SetName { table: table.clone(), set: set.into() });
        let mut set = netfilter.get(&mut name.request(NFT_MSG_GETSET, 0), |body| {
            let (_, set) = message::split::<NetfilterHeader>(body)?;
            Some(Self {
                name: name.clone(),
                flags: set.big_endian(NFTA_SET_FLAGS).unwrap_or(0),
                key_len: set.big_endian(NFTA_SET_KEY_LEN)? as usize,
                data_len: set.big_endian(NFTA_SET_DATA_LEN).unwrap_or(0) as usize,
                object_type: set.big_endian(NFTA_SET_OBJ_TYPE),
                listing: None,
            })
        })?;
        if !set.changes_silently() {
            let mut dump = name.request(NFT_MSG_GETSETELEM, NLM_F_DUMP);
            let bodies = netfilter.dump_if_short(&mut dump, LISTING_LIMIT)?;
            set.listing = bodies.map(|all| all.iter().flat_map(|body| elements(body)).collect());
        }
        Ok(set)
    }

    pub(super) fn is_anonymous(&self) -> bool {
        self.flags & NFT_SET_ANONYMOUS != 0
    }

    pub(crate) fn has_intervals(&self) -> bool {
        self.flags & NFT_SET_INTERVAL != 0
    }

    /// Linux announces neither an element that expires nor one that a packet adds.
    pub(crate) fn changes_silently(&self) -> bool {
        self.flags & (NFT_SET_TIMEOUT | NFT_SET_EVAL) != 0
    }
}

impl SetName {
    /// Asks for the element that holds a key, or without one for the catch-all element.
    pub(crate) fn element(
        &self,
        netfilter: &mut Socket,
        key: Option<&[u8]>,
    ) -> Result<Option<Element>> {
        let mut request = self.request(NFT_MSG_GETSETELEM, 0);
        request.nest(NFTA_SET_ELEM_LIST_ELEMENTS, |list| {
            list.nest(NFTA_LIST_ELEM, |element| match key {
                Some(key) => {
                    element.nest(NFTA_SET_ELEM_KEY, |data| data.put_bytes(NFTA_DATA_VALUE, key))
                }
                None => element.put(NFTA_SET_ELEM_FLAGS, NFT_SET_ELEM_CATCHALL.to_be_bytes()),
            })
        });
        match netfilter.get(&mut request, |body| Some(elements(body).next())) {
            Err(Errno::NOENT) => Ok(None),
            // Linux has catch-all elements from 5.13 on.
            Err(Errno::INVAL) if key.is_none() => Ok(None),
            answer => answer,
        }
    }

    fn request(&self, kind: u16, flags: u16) -> Request {
        let mut request = self.table.request(kind, flags);
        request.put_text(NFTA_SET_NAME, &self.set);
        request
    }
}

/// The elements in a message, without those that only end an interval.
fn elements(body: &[u8]) -> impl Iterator<Item = Element> {
    let (_, attributes) = message::split::<NetfilterHeader>(body).unwrap_or_default();
    attributes.nested(NFTA_SET_ELEM_LIST_ELEMENTS).iter().filter_map(|(_, element)| {
        let element = Attributes::new(element);
        let flags = element.big_endian(NFTA_SET_ELEM_FLAGS).unwrap_or(0);
        let data = element.nested(NFTA_SET_ELEM_DATA);
        let several = element.nested(NFTA_SET_ELEM_EXPRESSIONS).iter().map(|(_, one)| one);
        let mut expressions = several.chain(element.bytes(NFTA_SET_ELEM_EXPR)).map(Attributes::new);
        (flags & NFT_SET_ELEM_INTERVAL_END == 0).then(|| Element {
            key: element.nested(NFTA_SET_ELEM_KEY).bytes(NFTA_DATA_VALUE).map(<[u8]>::to_vec),
            data: data.bytes(NFTA_DATA_VALUE).unwrap_or_default().to_vec(),
            verdict: verdict(data),
            is_limited: expressions.any(|one| !one.text(NFTA_EXPR_NAME).is_some_and(is_inert)),
        })
    })
}
