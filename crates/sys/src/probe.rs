//! Testing a pointer of the program's without a system call.
//!
//! As in the kernel, the test is a plain access, and a table says where to go on if it faults. The
//! process's handler for `SIGSEGV` and `SIGBUS` must call [`recover`] before anything else.

use std::arch::asm;

/// The smallest page. Nothing is ever mapped in the first.
const PAGE: usize = 4096;

/// A probing instruction and where its failure leads, each as a distance from its own field.
#[repr(C)]
struct Entry {
    instruction: i32,
    recovery: i32,
}

unsafe extern "C" {
    // The linker defines these at the ends of the section.
    static __start_shunt_probes: [Entry; 0];
    static __stop_shunt_probes: [Entry; 0];
}

/// Runs one instruction on `$address`, and returns false from the function if that faults.
macro_rules! access {
    ($instruction:literal, $address:expr $(, $($operand:tt)+)?) => {
        asm!(
            concat!("2: ", $instruction),
            ".pushsection shunt_probes, \"aR\"",
            ".balign 4",
            ".long 2b - .",
            ".long {fault} - .",
            ".popsection",
            address = in(reg) $address,
            fault = label { return false },
            $($($operand)+,)?
            options(nostack),
        )
    };
}

#[inline(always)]
fn can_read_byte(address: *const u8) -> bool {
    can_read_last_byte(address)
}

/// The distance to that byte is part of the instruction.
#[inline(always)]
fn can_read_last_byte<T>(address: *const T) -> bool {
    const { assert!(size_of::<T>() != 0 && size_of::<T>() <= PAGE) };
    // SAFETY: a load changes nothing, and `recover` turns its fault into a jump.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        access!("cmp byte ptr [{address} + {last}], 0", address, last = const size_of::<T>() - 1);
        #[cfg(target_arch = "aarch64")]
        access!("ldrb wzr, [{address}, #{last}]", address, last = const size_of::<T>() - 1);
    }
    true
}

/// # Safety
/// No other thread writes to the byte meanwhile.
#[inline(always)]
unsafe fn can_write_byte(address: *const u8) -> bool {
    // SAFETY: the byte keeps its value, and `recover` turns a fault into a jump.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        access!("or byte ptr [{address}], 0", address);
        #[cfg(target_arch = "aarch64")]
        {
            if !can_read_byte(address) {
                return false;
            }
            access!("strb {byte:w}, [{address}]", address, byte = in(reg) address.read_volatile());
        }
    }
    true
}

/// Whether `test` holds for a byte in each page of `count` values.
#[inline(always)]
fn each_page<T>(start: *const T, count: usize, test: impl Fn(*const u8) -> bool) -> bool {
    let (start, len) = (start.cast::<u8>(), count.saturating_mul(size_of::<T>()));
    // Null and kernel addresses are refused by comparison, which works even without the handler.
    len == 0
        || start.addr() as isize >= PAGE as isize
            && test(start)
            && (len <= PAGE || (PAGE..len).step_by(PAGE).all(|at| test(start.wrapping_add(at))))
            && test(start.wrapping_add(len - 1))
}

/// Whether `count` values at `start` can be read.
#[inline(always)]
pub fn can_read<T>(start: *const T, count: usize) -> bool {
    each_page(start, count, can_read_byte)
}

/// Whether the value at `address`, which is no longer than a page, can be read.
#[inline(always)]
pub fn can_read_one<T>(address: *const T) -> bool {
    address.addr() as isize >= PAGE as isize
        && can_read_byte(address.cast())
        && can_read_last_byte(address)
}

/// Whether `count` values at `start` can be read and written.
///
/// # Safety
/// No other thread writes meanwhile to the last byte, or to one that lies a multiple of 4,096 bytes
/// from `start`.
#[inline(always)]
pub unsafe fn can_write<T>(start: *mut T, count: usize) -> bool {
    // SAFETY: this function's contract.
    each_page(start, count, |address| unsafe { can_write_byte(address) })
}

/// How many of `count` values at `start` come before the first that cannot be read.
#[inline(always)]
pub fn readable_count<T>(start: *const T, count: usize) -> usize {
    #[cold]
    fn readable_len(start: *const u8) -> usize {
        let mut len = 0;
        while can_read(start.wrapping_add(len), 1) {
            len += PAGE - (start.addr() + len) % PAGE;
        }
        len
    }
    if can_read(start, count) {
        count
    } else {
        count.min(readable_len(start.cast()) / size_of::<T>())
    }
}

/// The value at `address`, unless that cannot be read.
///
/// # Safety
/// Any bytes are a valid `T`, and no other thread unmaps them meanwhile.
#[inline(always)]
pub unsafe fn read<T>(address: *const T) -> Option<T> {
    // SAFETY: the bytes have just been found readable.
    can_read_one(address).then(|| unsafe { address.read_unaligned() })
}

/// If a probe raised this signal, makes the probe fail when the handler returns, and says so.
pub fn recover(info: &libc::siginfo_t, context: &mut libc::ucontext_t) -> bool {
    if !matches!(info.si_signo, libc::SIGSEGV | libc::SIGBUS) || info.si_code <= 0 {
        return false;
    }
    #[cfg(target_arch = "x86_64")]
    let counter = &mut context.uc_mcontext.gregs[libc::REG_RIP as usize];
    #[cfg(target_arch = "aarch64")]
    let counter = &mut context.uc_mcontext.pc;
    let target = |field: &i32| std::ptr::from_ref(field).addr().wrapping_add(*field as usize);
    let entry = table().iter().find(|entry| target(&entry.instruction) == *counter as usize);
    entry.inspect(|entry| *counter = target(&entry.recovery) as _).is_some()
}

fn table() -> &'static [Entry] {
    // A probe of its own makes sure that the section exists.
    can_read_byte(&0);
    let (start, stop) = (&raw const __start_shunt_probes, &raw const __stop_shunt_probes);
    let len = (stop.addr() - start.addr()) / size_of::<Entry>();
    // SAFETY: the section holds nothing but entries.
    unsafe { std::slice::from_raw_parts(start.cast(), len) }
}

#[cfg(test)]
mod tests {
    use std::ptr::null_mut;

    use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

    use super::*;

    extern "C" fn handler(_: i32, info: &libc::siginfo_t, context: &mut libc::ucontext_t) {
        assert!(recover(info, context));
    }

    #[test]
    fn a_range_is_accessible_only_if_each_of_its_pages_is() {
        let page = rustix::param::page_size();
        // SAFETY: the handler suits SA_SIGINFO, and the mapping is this test's own.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) =
                (handler as *const () as usize, libc::SA_SIGINFO);
            libc::sigaction(libc::SIGSEGV, &action, null_mut());
            let access = ProtFlags::READ | ProtFlags::WRITE;
            let start = mmap_anonymous(null_mut(), 4 * page, access, MapFlags::PRIVATE).unwrap();
            mprotect(start.add(page), page, MprotectFlags::READ).unwrap();
            mprotect(start.add(2 * page), page, MprotectFlags::empty()).unwrap();
            let start = start.cast::<u8>();

            assert!(can_read(start, 2 * page) && !can_read(start, 2 * page + 1));
            assert!(can_write(start, page) && !can_write(start, page + 1));
            assert!(!can_read(start, 4 * page) && !can_read(start, usize::MAX));
            assert!(can_read(start.add(2 * page), 0));
            assert_eq!(readable_count(start.add(2 * page - 10).cast::<u32>(), 9), 2);
            assert_eq!(read(start.add(2 * page - 4).cast::<u32>()), Some(0));
            assert_eq!(read(start.add(2 * page - 3).cast::<u32>()), None);
            assert_eq!(read((1_usize << 60) as *const u8), None);
        }
    }
}
