//! A command on a context that another process opened.
//!
//! rdma-core has no call for that. The kernel refuses such a process's `write`, but not its
//! `ioctl`. The layouts and numbers are those of `rdma/rdma_user_ioctl_cmds.h` and
//! `rdma/ib_user_ioctl_cmds.h`.

use std::os::fd::{AsRawFd, BorrowedFd};

use shunt_sys::{Errno, raw};

const RDMA_VERBS_IOCTL: usize = 0xc018_1b01;
const UVERBS_OBJECT_FLOW: u16 = 9;
const UVERBS_METHOD_FLOW_DESTROY: u16 = 0;
const UVERBS_ATTR_DESTROY_FLOW_HANDLE: u16 = 0;
const UVERBS_ATTR_F_MANDATORY: u16 = 1;
/// `enum rdma_driver_id` starts with mlx5, and has room to grow below this.
const DRIVER_LIMIT: u32 = 32;

/// `struct ib_uverbs_ioctl_hdr`, followed by one `struct ib_uverbs_attr`.
#[derive(Default)]
#[repr(C)]
struct Command {
    length: u16,
    object_id: u16,
    method_id: u16,
    num_attrs: u16,
    reserved1: u64,
    driver_id: u32,
    reserved2: u32,
    attr_id: u16,
    len: u16,
    flags: u16,
    attr_data: u16,
    data: u64,
}

/// Destroys the flow rule with [`handle`](crate::Flow::handle) in the context whose command
/// descriptor is `context`. Dropping the owner's `Flow` afterwards then fails, and leaks its few bytes.
pub fn destroy_flow(context: BorrowedFd<'_>, handle: u32) -> Result<(), Errno> {
    let send = |driver_id| {
        let mut command = Command {
            length: size_of::<Command>() as u16,
            object_id: UVERBS_OBJECT_FLOW,
            method_id: UVERBS_METHOD_FLOW_DESTROY,
            num_attrs: 1,
            driver_id,
            attr_id: UVERBS_ATTR_DESTROY_FLOW_HANDLE,
            flags: UVERBS_ATTR_F_MANDATORY,
            data: handle.into(),
            ..Command::default()
        };
        let arguments = [context.as_raw_fd() as usize, RDMA_VERBS_IOCTL, &raw mut command as usize];
        // SAFETY: the command holds no pointer, and has the length that it states.
        unsafe { raw::syscall(libc::SYS_ioctl, arguments) }.map(drop)
    };
    // A command must name the card's driver, and the kernel refuses any other before it acts.
    (1..DRIVER_LIMIT).map(send).find(|sent| *sent != Err(Errno::INVAL)).unwrap_or(Err(Errno::INVAL))
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{self, Stdio};

    use super::*;

    #[test]
    fn the_command_is_the_kernels() {
        macro_rules! claims {
            ($($constant:ident)*; $($header:ident)*; $($attribute:ident)*) => {[
                $((stringify!($constant).to_owned(), $constant as usize),)*
                $((
                    format!("offsetof(struct ib_uverbs_ioctl_hdr, {})", stringify!($header)),
                    offset_of!(Command, $header),
                ),)*
                $((
                    format!("offsetof(struct ib_uverbs_ioctl_hdr, attrs[0].{})", stringify!($attribute)),
                    offset_of!(Command, $attribute),
                ),)*
                ("offsetof(struct ib_uverbs_ioctl_hdr, attrs[1])".to_owned(), size_of::<Command>()),
            ]};
        }
        let claims = claims! {
            RDMA_VERBS_IOCTL UVERBS_OBJECT_FLOW UVERBS_METHOD_FLOW_DESTROY
            UVERBS_ATTR_DESTROY_FLOW_HANDLE UVERBS_ATTR_F_MANDATORY;
            length object_id method_id num_attrs driver_id;
            attr_id len flags data
        };
        let headers = ["stddef.h", "rdma/rdma_user_ioctl_cmds.h", "rdma/ib_user_ioctl_cmds.h"];
        let mut source = headers.map(|header| format!("#include <{header}>\n")).concat();
        for (expression, value) in claims {
            source += &format!("_Static_assert({expression} == {value}, \"{expression}\");\n");
        }

        let mut compiler = process::Command::new("cc")
            .args(["-fsyntax-only", "-x", "c", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .expect("this test needs a C compiler");
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        assert!(compiler.wait().unwrap().success());
    }
}
