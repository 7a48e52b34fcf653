//! What a user can do about a reason.

use shunt_stats::Reason;

/// `None` if nothing needs doing, nothing helps, or the reason's own sentence says what to do.
pub(super) fn about(reason: Reason, cause: Option<&str>) -> Option<String> {
    use Reason::*;
    let advice = match (reason, cause) {
        (SocketOption | UnusualCall, Some(cause)) if cause.contains('_') => {
            return Some(format!("If the program can do without {cause}, turn that off."));
        }
        (SocketOption | UnusualCall, _) => {
            "See whether the program has a setting to avoid it; strace shows the calls."
        }
        (Interface, _) => "Add the interface to SHUNT_INTERFACES.",
        (Rule, _) => "`shunt config` shows the rules and settings.",
        (NoDevice, _) => "Run `shunt doctor` as the program's user.",
        (Nat, _) => {
            "Use addresses that are not translated, such as the host's network for a container."
        }
        (UnseenWaiter, _) => "Have the program wait with poll, select or epoll, or spin.",
        (UpperLayer, _) => "Turn kernel TLS or multipath TCP off in the program.",
        (Splice, _) => "Turn splicing off in the program.",
        (Pacing, _) => "Turn SO_MAX_PACING_RATE off in the program.",
        (AsyncIo, _) => "Have the program use epoll for its sockets.",
        (Shared, _) => "Give each process a socket of its own, with SO_REUSEPORT.",
        (Seccomp, _) => "Turn the program's sandbox off, if that is acceptable.",
        (NoResources, _) => "Raise `ulimit -n` and `ulimit -l`, or SHUNT_MEMORY.",
        (Crowded, _) => "Give the thread a core of its own.",
        (ShortLived, _) => "Have the clients keep their connections open.",
        (ManyPeers, _) => "Have the clients keep their ports.",
        (Quiet, _) => "SHUNT_ADOPT=always keeps a quiet connection.",
        _ => return None,
    };
    Some(advice.into())
}
