//! One `RDMA_VERBS_IOCTL`: a method and its attributes (`rdma_user_ioctl_cmds.h`).

use std::ffi::c_void;
use std::slice;

use shunt_sys::{Errno, Result};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Objects, methods and attributes from this number up are the driver's.
pub(crate) const DRIVER: u16 = 0x1000;
const VALID_OUTPUT: u16 = 2;

#[repr(C)]
struct Header {
    len: u16,
    object: u16,
    method: u16,
    attribute_count: u16,
    reserved: [u64; 2],
}

#[repr(C)]
struct Attribute {
    id: u16,
    len: u16,
    flags: u16,
    reserved: u16,
    /// A pointer, a handle, or an input of up to 8 bytes.
    data: u64,
}

pub(crate) struct Request {
    pub(crate) object: u16,
    pub(crate) method: u16,
    attributes: &'static mut [Attribute],
}

impl Request {
    /// # Safety
    /// The command, and every buffer that it names, stays valid while the request lives.
    pub(crate) unsafe fn new(command: *mut c_void) -> Result<Self> {
        let start = command.cast::<Header>();
        // SAFETY: the caller's promise.
        let header = unsafe { start.as_ref() }.ok_or(Errno::FAULT)?;
        let count = usize::from(header.attribute_count);
        if usize::from(header.len) != size_of::<Header>() + count * size_of::<Attribute>() {
            return Err(Errno::INVAL);
        }
        // SAFETY: the attributes follow the header, as its length says.
        let attributes = unsafe { slice::from_raw_parts_mut(start.add(1).cast(), count) };
        Ok(Self { object: header.object, method: header.method, attributes })
    }

    /// A request for a method that does not exist.
    pub(crate) fn unknown() -> Self {
        Self { object: DRIVER - 1, method: 0, attributes: &mut [] }
    }

    /// An input's bytes; none if it is absent.
    pub(crate) fn bytes(&self, id: u16) -> &[u8] {
        let Some(attribute) = self.find(id) else { return &[] };
        let len = usize::from(attribute.len);
        attribute.data.as_bytes().get(..len).unwrap_or_else(|| {
            // SAFETY: a longer input is behind a pointer, which `new`'s caller vouched for.
            unsafe { slice::from_raw_parts(attribute.data as *const u8, len) }
        })
    }

    /// An input, with zeros for whatever an older library leaves out.
    pub(crate) fn input<T: FromBytes + IntoBytes>(&self, id: u16) -> T {
        zero_extended(self.bytes(id))
    }

    pub(crate) fn handle(&self, id: u16) -> Result<u32> {
        self.find(id).map(|attribute| attribute.data as u32).ok_or(Errno::INVAL)
    }

    pub(crate) fn set_handle(&mut self, id: u16, handle: u32) {
        self.find_mut(id).into_iter().for_each(|attribute| attribute.data = handle.into());
    }

    /// How many bytes an output holds.
    pub(crate) fn room(&self, id: u16) -> usize {
        self.find(id).map_or(0, |attribute| attribute.len.into())
    }

    /// Fills an output, if it is present, with as much as fits and then zeros.
    pub(crate) fn output<T: IntoBytes + Immutable + ?Sized>(&mut self, id: u16, value: &T) {
        let Some(attribute) = self.find_mut(id).filter(|attribute| attribute.data != 0) else {
            return;
        };
        attribute.flags |= VALID_OUTPUT;
        // SAFETY: an output is behind a pointer, which `new`'s caller vouched for.
        let room =
            unsafe { slice::from_raw_parts_mut(attribute.data as *mut u8, attribute.len.into()) };
        room.fill(0);
        room.iter_mut().zip(value.as_bytes()).for_each(|(to, from)| *to = *from);
    }

    fn find(&self, id: u16) -> Option<&Attribute> {
        self.attributes.iter().find(|attribute| attribute.id == id)
    }

    fn find_mut(&mut self, id: u16) -> Option<&mut Attribute> {
        self.attributes.iter_mut().find(|attribute| attribute.id == id)
    }
}

/// Reads a structure from the start of `bytes`, with zeros where they run out.
pub(crate) fn zero_extended<T: FromBytes + IntoBytes>(bytes: &[u8]) -> T {
    let mut value = T::new_zeroed();
    value.as_mut_bytes().iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
    value
}
