//! Protection domains, memory regions and address handles.

use std::ptr::NonNull;

use rustix::mm::{self, MsyncFlags};
use shunt_model::{Access, Error};
use shunt_sys::{Errno, Result};

use super::{CORE_OUT, DRIVER_OUT, core_input};
use crate::abi::{CreateAddressHandle, Membership, RegisterMemory};
use crate::context::Context;
use crate::objects::Object;
use crate::request::Request;

impl Context {
    pub(super) fn allocate_domain(&mut self, request: &mut Request) -> Result<()> {
        let handle = self.objects.insert(Object::Domain, &[]);
        request.output(CORE_OUT, &handle);
        request.output(DRIVER_OUT, &self.objects.domain(handle)?);
        Ok(())
    }

    pub(super) fn register_memory(&mut self, request: &mut Request) -> Result<()> {
        const ON_DEMAND: u32 = 1 << 6;
        let RegisterMemory { start, len, address, domain, access } = core_input(request);
        if access & ON_DEMAND != 0 {
            return Err(Errno::OPNOTSUPP);
        }
        let (number, memory) = (self.objects.domain(domain)?, self.pin(start, len)?);
        // SAFETY: the range is mapped, and the program keeps it so while it is registered.
        let key = unsafe { self.card.register_in(number, memory, address, Access(access)) };
        let key = key.map_err(Error::errno)?;
        let handle = self.objects.insert(Object::Region { key, len }, &[domain]);
        request.output(CORE_OUT, &[handle, key, key]);
        Ok(())
    }

    /// Checks that a range of the program's memory is mapped, and within the limit on locked memory.
    pub(crate) fn pin(&self, start: u64, len: u64) -> Result<NonNull<[u8]>> {
        let pinned = self.objects.iter().map(|object| match object {
            Object::Region { len, .. } => *len,
            Object::Umem(memory) => memory.len() as u64,
            _ => 0,
        });
        if len == 0 || start.checked_add(len).is_none() {
            return Err(Errno::INVAL);
        }
        if pinned.fold(len, u64::saturating_add) > self.settings.lockable {
            return Err(Errno::NOMEM);
        }
        let (start, len) = (start as usize, len as usize);
        let into_page = start % rustix::param::page_size();
        // SAFETY: this call changes nothing; it only fails if part of the range is not mapped.
        unsafe { mm::msync((start - into_page) as *mut _, into_page + len, MsyncFlags::ASYNC) }
            .map_err(|_| Errno::FAULT)?;
        Ok(NonNull::slice_from_raw_parts(NonNull::new(start as *mut u8).ok_or(Errno::FAULT)?, len))
    }

    /// libmlx5 asks only on RoCE, to learn the MAC address behind a GID.
    pub(super) fn create_address_handle(&mut self, request: &mut Request) -> Result<()> {
        const RESPONSE_LEN: u32 = 10;
        let asked: CreateAddressHandle = core_input(request);
        self.objects.domain(asked.domain)?;
        if asked.port != 1 || asked.is_global == 0 {
            return Err(Errno::INVAL);
        }
        let mac = self.resolve(&asked.gid, asked.source_index)?;
        request.output(CORE_OUT, &self.objects.insert(Object::AddressHandle, &[asked.domain]));
        request.output(DRIVER_OUT, &[&RESPONSE_LEN.to_ne_bytes()[..], &mac].concat()[..]);
        Ok(())
    }

    /// The MAC address for a RoCE destination.
    pub(super) fn resolve(&mut self, gid: &[u8; 16], source_index: u8) -> Result<[u8; 6]> {
        self.fabric.join(&mut self.card, &mut self.complaints)?;
        self.identity.address.gids.get(usize::from(source_index)).ok_or(Errno::NODATA)?;
        match *gid {
            [0xff, .., a, b, c, d] => Ok([0x33, 0x33, a, b, c, d]),
            _ => self.card.resolve(gid).ok_or(Errno::TIMEDOUT),
        }
    }

    pub(super) fn set_membership(&mut self, request: &Request, member: bool) -> Result<()> {
        let Membership { group, qp, .. } = core_input(request);
        self.card.set_membership(self.objects.qp(qp)?.number, group, member).map_err(Error::errno)
    }
}
