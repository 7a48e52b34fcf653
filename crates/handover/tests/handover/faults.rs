//! Makes chosen system calls fail, by answering them in the kernel's place (`seccomp_unotify(2)`).

use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;

use rustix::event::{PollFd, PollFlags, poll};
use shunt_sys::Errno;

/// Every call that hand-back makes on a socket.
const SOCKET_CALLS: [libc::c_long; 11] = [
    libc::SYS_setsockopt,
    libc::SYS_getsockopt,
    libc::SYS_getsockname,
    libc::SYS_bind,
    libc::SYS_connect,
    libc::SYS_shutdown,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_ioctl,
];
const NOTIFICATION_RECEIVE: libc::c_ulong = 0xc050_2100;
const NOTIFICATION_SEND: libc::c_ulong = 0xc018_2101;

/// Numbers the socket calls of all the work that it runs, and fails some of them.
pub(crate) struct Faults {
    failing: Range<usize>,
    error: Errno,
    calls: usize,
}

impl Faults {
    pub(crate) fn new(failing: Range<usize>, error: Errno) -> Self {
        Self { failing, error, calls: 0 }
    }

    pub(crate) fn have_struck(&self) -> bool {
        self.calls > self.failing.start
    }

    /// Runs `work` on a thread of its own, since a filter cannot be removed.
    pub(crate) fn run<T: Send>(&mut self, work: impl FnOnce() -> T + Send) -> T {
        let (sender, receiver) = mpsc::channel();
        std::thread::scope(|scope| {
            let worker = scope.spawn(move || {
                let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
                let listener = filter(&SOCKET_CALLS, libc::SECCOMP_RET_USER_NOTIF, flags);
                // SAFETY: the kernel has just made the descriptor.
                sender.send(unsafe { OwnedFd::from_raw_fd(listener) }).unwrap();
                work()
            });
            let listener = receiver.recv().unwrap();
            while has_call(&listener) {
                self.answer(&listener);
            }
            worker.join().unwrap()
        })
    }

    /// Any signal withdraws a waiting call, even the `SIGCHLD` of another test's child. The kernel
    /// then makes the call again, so it counts only once it is answered.
    fn answer(&mut self, listener: &OwnedFd) {
        let fd = listener.as_raw_fd();
        // SAFETY: the structure is plain integers.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel fills in the structure.
        if is_withdrawn(unsafe { libc::ioctl(fd, NOTIFICATION_RECEIVE, &mut call) }) {
            return;
        }
        let (error, flags) = match self.failing.contains(&self.calls) {
            true => (-self.error.raw_os_error(), 0),
            false => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let answer = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the kernel only reads the structure.
        if !is_withdrawn(unsafe { libc::ioctl(fd, NOTIFICATION_SEND, &answer) }) {
            self.calls += 1;
        }
    }
}

fn is_withdrawn(result: libc::c_int) -> bool {
    let error = std::io::Error::last_os_error();
    let is_gone = matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR));
    assert!(result == 0 || is_gone, "{error}");
    result != 0
}

/// Waits for the thread's next call, or its end.
fn has_call(listener: &OwnedFd) -> bool {
    let mut waiting = [PollFd::new(listener, PollFlags::IN)];
    poll(&mut waiting, None).unwrap();
    waiting[0].revents().contains(PollFlags::IN)
}

/// Runs `work` on a thread for which `call` has the seccomp result `action`.
pub(crate) fn forbidding<T: Send>(
    call: libc::c_long,
    action: u32,
    work: impl FnOnce() -> T + Send,
) -> T {
    let confined = || {
        filter(&[call], action, 0);
        work()
    };
    std::thread::scope(|scope| scope.spawn(confined).join().unwrap())
}

fn filter(calls: &[libc::c_long], action: u32, flags: libc::c_ulong) -> i32 {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in calls {
        program.push(step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32));
        program.push(step(libc::BPF_RET, 0, action));
    }
    program.push(step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let header = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    // SAFETY: the kernel only reads the header and the program.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &header) };
    assert!(result >= 0, "cannot install a filter: {}", std::io::Error::last_os_error());
    result as i32
}
