//! `sendfile`: the file is read straight into the send ring.

use std::io::IoSliceMut;
use std::os::fd::RawFd;

use rustix::fs::{FileType, OFlags, SeekFrom, Stat};
use shunt_handover::ByteRing;
use shunt_stats::Reason;
use shunt_sys::{Result, option, raw};
use shunt_tcp::Seq;

use super::cursor::LONGEST_TRANSFER;
use crate::carrier::stream::Source;
use crate::socket::Culprit;
use crate::{Direction, Progress, SendRequest, SocketHandle, Transfer};

/// How much is copied at a time once the socket is back in the kernel.
const COPY_CHUNK: usize = 64 << 10;

/// The arguments of one `sendfile` call, and how far it has come.
#[derive(Debug)]
pub struct FileRange<'a> {
    file: raw::ProgramFd,
    /// Without one, the file's own position is used and moved.
    offset: Option<&'a mut i64>,
    remaining: usize,
    done: usize,
    checked: bool,
}

impl<'a> FileRange<'a> {
    /// Up to `len` bytes of `file`.
    pub fn new(file: RawFd, offset: Option<&'a mut i64>, len: usize) -> Self {
        Self { file: raw::program_fd(file), offset, remaining: len, done: 0, checked: false }
    }

    /// Whether the source is a plain file, and the kernel would find no fault with the range.
    fn is_ordinary(&self) -> bool {
        let start = self.offset.as_deref().copied().unwrap_or(0);
        let has_data = |it: Stat| FileType::from_raw_mode(it.st_mode).is_file() && it.st_size > 0;
        let unusual = OFlags::DIRECT | OFlags::WRONLY | OFlags::PATH;
        (1..=isize::MAX as usize).contains(&self.remaining)
            && start >= 0
            && start.checked_add(self.remaining.min(LONGEST_TRANSFER) as i64).is_some()
            && rustix::fs::fstat(self.file).is_ok_and(has_data)
            && rustix::fs::fcntl_getfl(self.file).is_ok_and(|flags| !flags.intersects(unusual))
    }

    fn read(&mut self, pieces: &mut [IoSliceMut<'_>]) -> Result<usize> {
        let len = match &self.offset {
            Some(offset) => rustix::io::preadv(self.file, pieces, **offset as u64),
            None => rustix::io::readv(self.file, pieces),
        }?;
        self.offset.iter_mut().for_each(|offset| **offset += len as i64);
        let is_short = len < pieces.iter().map(|piece| piece.len()).sum();
        self.remaining = if is_short { 0 } else { self.remaining - len };
        self.done += len;
        Ok(len)
    }

    fn unread(&mut self, len: usize) {
        (self.remaining, self.done) = (self.remaining + len, self.done - len);
        match &mut self.offset {
            Some(offset) => **offset -= len as i64,
            None => drop(rustix::fs::seek(self.file, SeekFrom::Current(-(len as i64)))),
        }
    }
}

impl Source for FileRange<'_> {
    fn remaining(&self) -> usize {
        self.remaining
    }

    fn copy_to(&mut self, ring: &mut ByteRing, seq: Seq, len: usize) -> Result<usize> {
        self.read(&mut ring.slices_mut(seq, len).map(IoSliceMut::new))
    }

    fn flags(&self) -> i32 {
        0
    }
}

impl Transfer for FileRange<'_> {
    const DIRECTION: Direction = Direction::Send;
    const IS_CANCELLATION_POINT: bool = false;

    fn attempt(&mut self, socket: &mut SocketHandle<'_>) -> Progress {
        if socket.with_stream(|_, _, _| ()).is_none() {
            return Progress::Kernel;
        }
        if !self.checked && !self.is_ordinary() {
            socket.hand_back_for(Reason::UnusualCall, Culprit::Named("sendfile of such a file"));
            return Progress::Kernel;
        }
        (self.checked, self.remaining) = (true, self.remaining.min(LONGEST_TRANSFER));
        socket.write_stream(self)
    }

    /// The kernel's own `sendfile` cannot be told not to block, so this copies.
    fn attempt_on_kernel(&mut self, socket: &mut SocketHandle<'_>) -> Option<Result<usize>> {
        let (socket, mut chunk) = (socket.get()?, vec![0; COPY_CHUNK]);
        let outcome = loop {
            let (earlier, room) = (self.done, self.remaining.min(chunk.len()));
            let len = match self.read(&mut [IoSliceMut::new(&mut chunk[..room])]) {
                Ok(len @ 1..) => len,
                end => break end,
            };
            // SAFETY: the chunk outlives the request.
            let mut request = unsafe { SendRequest::new(chunk.as_ptr().cast(), len, 0) };
            request.pieces.done = earlier;
            let result = request.finish_on_kernel(socket);
            self.unread(request.len());
            if !request.is_empty() {
                let result = result?;
                if self.done != 0 {
                    // The kernel's `sendfile` tries once more, which uses up the socket's error.
                    let _ = option::get(socket.fd(), libc::SOL_SOCKET, libc::SO_ERROR);
                }
                break result;
            }
        };
        let result = if self.done == 0 { outcome } else { Ok(self.done) };
        socket.count_kernel(Direction::Send, result, 1);
        Some(result)
    }

    fn transferred(&self) -> usize {
        self.done
    }
}
