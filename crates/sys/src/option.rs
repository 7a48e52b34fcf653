//! Socket options of any level and name.

use std::os::fd::{AsFd, AsRawFd};

use crate::{Errno, Result, raw};

/// Reads an integer option.
pub fn get(fd: impl AsFd, level: i32, name: i32) -> Result<i32> {
    let mut value = [0; 4];
    get_bytes(fd, level, name, &mut value)?;
    Ok(i32::from_ne_bytes(value))
}

/// Sets an integer option.
pub fn set(fd: impl AsFd, level: i32, name: i32, value: i32) -> Result<()> {
    set_bytes(fd, level, name, &value.to_ne_bytes())
}

/// Reads an option into `value` and returns the length that the kernel reports.
///
/// `SO_GET_FILTER` counts in instructions and would overrun `value`, so that must be empty for it.
pub fn get_bytes(fd: impl AsFd, level: i32, name: i32, value: &mut [u8]) -> Result<usize> {
    if (level, name) == (libc::SOL_SOCKET, libc::SO_GET_FILTER) && !value.is_empty() {
        return Err(Errno::INVAL);
    }
    let mut len = value.len() as libc::socklen_t;
    let fd = fd.as_fd().as_raw_fd();
    let arguments = [
        fd as usize,
        level as usize,
        name as usize,
        value.as_mut_ptr() as usize,
        &raw mut len as usize,
    ];
    // SAFETY: the kernel writes at most `len` bytes to `value`, and `len` itself.
    unsafe { raw::syscall(libc::SYS_getsockopt, arguments) }.map(|_| len as usize)
}

/// Sets an option from its bytes.
pub fn set_bytes(fd: impl AsFd, level: i32, name: i32, value: &[u8]) -> Result<()> {
    let fd = fd.as_fd().as_raw_fd();
    let arguments =
        [fd as usize, level as usize, name as usize, value.as_ptr() as usize, value.len()];
    // SAFETY: the kernel only reads `value`.
    unsafe { raw::syscall(libc::SYS_setsockopt, arguments) }.map(drop)
}

/// Attaches a classic BPF program as the socket's filter.
pub fn attach_filter(fd: impl AsFd, program: &[libc::sock_filter]) -> Result<()> {
    let len = u16::try_from(program.len()).map_err(|_| Errno::INVAL)?;
    let header = libc::sock_fprog { len, filter: program.as_ptr().cast_mut() };
    let arguments = [
        fd.as_fd().as_raw_fd() as usize,
        libc::SOL_SOCKET as usize,
        libc::SO_ATTACH_FILTER as usize,
        &raw const header as usize,
        size_of_val(&header),
    ];
    // SAFETY: the kernel only reads the header and the program that it points at.
    unsafe { raw::syscall(libc::SYS_setsockopt, arguments) }.map(drop)
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    #[test]
    fn a_filter_is_counted_but_never_copied() {
        let socket = UnixDatagram::unbound().unwrap();
        let keep = libc::sock_filter { code: libc::BPF_RET as u16, jt: 0, jf: 0, k: u32::MAX };
        attach_filter(&socket, &[keep; 3]).unwrap();
        let read =
            |room: &mut [u8]| get_bytes(&socket, libc::SOL_SOCKET, libc::SO_GET_FILTER, room);
        assert_eq!(read(&mut []), Ok(3));
        assert_eq!(read(&mut [0; 8]), Err(Errno::INVAL));
    }
}
