//! A message that Shunt takes from the kernel, to give to the program later.

use std::os::fd::BorrowedFd;

use shunt_sys::Result;

use super::{Name, RecvRequest};

/// The longest packet, with room for its link-layer header.
const LONGEST_DATA: usize = (64 << 10) + 256;
const LONGEST_CONTROL: usize = 1024;

#[derive(Debug)]
pub(crate) struct OwnedMessage {
    pub(crate) data: Vec<u8>,
    pub(crate) source: Option<Name>,
    pub(crate) control: Vec<u8>,
}

impl OwnedMessage {
    /// Receives without blocking.
    pub(crate) fn receive(fd: BorrowedFd<'_>, flags: i32) -> Result<Self> {
        let (mut name, mut control) = ([0_u8; 32], [0_u8; LONGEST_CONTROL]);
        let mut data = Vec::<u8>::with_capacity(LONGEST_DATA);
        let mut vector = libc::iovec { iov_base: data.as_mut_ptr().cast(), iov_len: LONGEST_DATA };
        // SAFETY: all zeros is a valid header, and it then points only at buffers that outlive the
        // call. The kernel has written as many bytes as it returns, if it has room for them.
        let header = unsafe {
            let mut header: libc::msghdr = std::mem::zeroed();
            (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as u32);
            (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
            (header.msg_control, header.msg_controllen) =
                (control.as_mut_ptr().cast(), control.len());
            let len = RecvRequest::from_message(&raw mut header, flags).receive_from_kernel(fd)?;
            data.set_len(len.min(LONGEST_DATA));
            header
        };
        data.shrink_to_fit();
        let source = name.get(..header.msg_namelen as usize).and_then(Name::from_c);
        Ok(Self { data, source, control: control[..header.msg_controllen].to_vec() })
    }
}
