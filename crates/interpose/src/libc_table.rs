//! Makes libc's own symbol table name Shunt's functions.
//!
//! Preloading wins only a search of the global scope. A look-up in libc's handle (ctypes, cffi, JNA,
//! .NET) and a library loaded with `RTLD_DEEPBIND` find libc's definition first, and would reach an
//! adopted socket without passing through Shunt. So the values of those definitions are rewritten, in this
//! process's private copy of the table. `dlsym` and `dlopen` stay libc's, so `RTLD_NEXT` and
//! `RUNPATH`, which depend on who calls them, keep their meaning.

use std::ffi::{CStr, c_void};
use std::ops::ControlFlow;

use once_cell::race::OnceBox;
use shunt_sys::{Result, raw};

use crate::chain::Link;
use crate::elf::{self, Object, SymbolTable};

/// A function that both Shunt and libc define.
struct Shared {
    name: &'static CStr,
    own: usize,
    libc: usize,
    /// The definition that follows Shunt's, which may be another preloaded library's.
    next: usize,
}

static SHARED: OnceBox<Vec<Shared>> = OnceBox::new();

/// What `RTLD_NEXT` gave for `name` before libc's table was rewritten.
pub(crate) fn next_definition(name: &CStr) -> Option<*mut c_void> {
    SHARED.get()?.iter().find(|it| it.name == name).map(|it| it.next as *mut c_void)
}

/// Rewrites the table. `links` are the functions that can be passed through another library.
pub(crate) fn redirect(links: &[&Link]) -> Option<()> {
    let (own, libc) = find_objects()?;
    let table = libc.symbols()?;
    let shared =
        SHARED.get_or_try_init(|| find_shared(&own, &libc, &table).map(Box::new).ok_or(())).ok()?;
    let targets = choose_targets(shared, links);
    while_writable(&libc, table.address(), || {
        for (function, target) in targets {
            // SAFETY: the entries are writable for now, and a look-up reads a value as one word.
            table.definitions(function.name).for_each(|entry| unsafe {
                // An old version with code of its own may have another contract.
                if libc.bias.wrapping_add((*entry).st_value as usize) == function.libc {
                    (&raw mut (*entry).st_value)
                        .write_volatile(target.wrapping_sub(libc.bias) as u64);
                }
            });
        }
    })
    .ok()
}

/// This library and libc, if they were loaded in that order. Otherwise Shunt interposes nothing.
fn find_objects() -> Option<(Object, Object)> {
    let (mut own, mut libc) = (None, None);
    elf::each_object(|object| {
        if object.segment_at(&raw const SHARED as usize).is_some() {
            own = Some(object);
        } else if object.path.to_bytes().ends_with(b"/libc.so.6") {
            libc = Some(object);
            return ControlFlow::Break(());
        }
        ControlFlow::Continue(())
    });
    own.zip(libc)
}

fn find_shared(own: &Object, libc: &Object, libc_table: &SymbolTable) -> Option<Vec<Shared>> {
    let own_table = own.symbols()?;
    // SAFETY: the path is a C string, and nothing new is loaded.
    let handle = unsafe { libc::dlopen(libc.path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    let describe = |name: &'static CStr| {
        libc_table.definitions(name).next()?;
        // SAFETY: the entry is in this library's table, and the name is a C string.
        unsafe {
            let value = (*own_table.definitions(name).next()?).st_value;
            let [libc, next] =
                [handle, libc::RTLD_NEXT].map(|scope| libc::dlsym(scope, name.as_ptr()) as usize);
            Some(Shared { name, own: own.bias + value as usize, libc, next })
        }
    };
    (!handle.is_null()).then(|| own_table.names().filter_map(describe).collect())
}

/// Where each of libc's definitions is to lead. One that is left out stays as it is.
fn choose_targets<'a>(shared: &'a [Shared], links: &[&Link]) -> Vec<(&'a Shared, usize)> {
    if shared.iter().all(|function| function.next == function.libc) {
        return shared.iter().map(|function| (function, function.own)).collect();
    }
    let link_of = |function: &Shared| links.iter().find(|link| link.name() == function.name);
    for function in shared {
        link_of(function).inspect(|link| link.join(function.own, function.next, function.libc));
    }
    let target = |function: &'a Shared| {
        // libc's other names for a function share its entry.
        let aliases = shared.iter().filter(|other| other.libc == function.libc);
        let entry = link_of(function).or_else(|| aliases.filter_map(link_of).next());
        let own = (function.next == function.libc).then_some(function.own);
        Some((function, entry.map(|link| link.entry()).or(own)?))
    };
    shared.iter().filter_map(target).collect()
}

/// Runs `write` with the segment of `object` that holds `address` made writable.
fn while_writable(object: &Object, address: usize, write: impl FnOnce()) -> Result<()> {
    let (span, flags) = object.segment_at(address).ok_or(shunt_sys::Errno::FAULT)?;
    // SAFETY: it only reads the auxiliary vector.
    let page = unsafe { libc::getauxval(libc::AT_PAGESZ) } as usize;
    let start = span.start & !(page - 1);
    let usual = [(libc::PF_W, libc::PROT_WRITE), (libc::PF_X, libc::PROT_EXEC)]
        .into_iter()
        .filter(|(flag, _)| flags & flag != 0)
        .fold(libc::PROT_READ, |all, (_, protection)| all | protection);
    // SAFETY: the segment never has less than its usual access.
    let protect = |protection| unsafe {
        raw::syscall(libc::SYS_mprotect, [start, span.end - start, protection as usize])
    };
    protect(usual | libc::PROT_WRITE)?;
    write();
    protect(usual).map(drop)
}
