//! Reading the objects that the dynamic loader has mapped.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::{ControlFlow, Range};
use std::{iter, slice};

use libc::{Elf64_Phdr, Elf64_Sym, dl_phdr_info};

const DT_NULL: usize = 0;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;

/// A loaded program or library. It must stay loaded while this value is used.
#[derive(Clone, Copy)]
pub(crate) struct Object {
    /// What the loader added to each address in the file.
    pub(crate) bias: usize,
    pub(crate) path: &'static CStr,
    headers: &'static [Elf64_Phdr],
}

/// Shows `visit` each object, in the order of loading. None is unloaded during its visit.
pub(crate) fn each_object(mut visit: impl FnMut(Object) -> ControlFlow<()>) {
    type Visit<'a> = &'a mut dyn FnMut(Object) -> ControlFlow<()>;
    unsafe extern "C" fn callback(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a mapped object, and passes on the pointer given below.
        unsafe {
            let object = Object {
                bias: (*info).dlpi_addr as usize,
                path: CStr::from_ptr((*info).dlpi_name),
                headers: slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
            };
            (*visit.cast::<Visit<'_>>())(object).is_break().into()
        }
    }
    let mut visit: Visit<'_> = &mut visit;
    // SAFETY: the callback's argument outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(callback), (&raw mut visit).cast()) };
}

/// The paths of the loaded libraries, apart from this one, that define `name`.
pub(crate) fn others_defining(name: &CStr) -> Vec<CString> {
    let mut paths = Vec::new();
    each_object(|object| {
        let is_own = object.segment_at(others_defining as *const () as usize).is_some();
        let defines = |table: SymbolTable| table.definitions(name).next().is_some();
        if !is_own && !object.path.is_empty() && object.symbols().is_some_and(defines) {
            paths.push(object.path.to_owned());
        }
        ControlFlow::Continue(())
    });
    paths
}

impl Object {
    /// The addresses and the `PF_*` flags of the loaded segment that holds `address`.
    pub(crate) fn segment_at(&self, address: usize) -> Option<(Range<usize>, u32)> {
        self.headers_of(libc::PT_LOAD)
            .map(|header| (self.span(header), header.p_flags))
            .find(|(span, _)| span.contains(&address))
    }

    /// Its executable segments, as far as they can be read.
    pub(crate) fn code(&self) -> impl Iterator<Item = &[u8]> {
        let is_code = |it: &&Elf64_Phdr| !it.p_flags & (libc::PF_R | libc::PF_X) == 0;
        self.headers_of(libc::PT_LOAD).filter(is_code).map(|header| {
            let span = self.span(header);
            // SAFETY: the segment is loaded and readable.
            unsafe { slice::from_raw_parts(span.start as *const u8, span.len()) }
        })
    }

    /// The addresses that the loader made read-only after it had relocated the object.
    pub(crate) fn relocated_span(&self) -> Option<Range<usize>> {
        self.headers_of(libc::PT_GNU_RELRO).next().map(|header| self.span(header))
    }

    /// Whether it has a note whose owner is `name`.
    pub(crate) fn has_note(&self, name: &CStr) -> bool {
        let is_mapped = |header: &&Elf64_Phdr| self.segment_at(self.span(header).start).is_some();
        self.headers_of(libc::PT_NOTE).filter(is_mapped).any(|header| {
            let span = self.span(header);
            // SAFETY: the notes lie within a loaded segment.
            let notes = unsafe { slice::from_raw_parts(span.start as *const u8, span.len()) };
            note_owners(notes, (header.p_align as usize).max(4)).any(|owner| owner == name)
        })
    }

    /// Its dynamic symbols, if it has the GNU hash table that linkers have made since 2006.
    pub(crate) fn symbols(&self) -> Option<SymbolTable> {
        let hash = self.dynamic_address(DT_GNU_HASH)? as *const u32;
        // SAFETY: the table starts with four words, and a Bloom filter of 64-bit words follows.
        unsafe {
            let [bucket_count, first_hashed, filter_len, _] = hash.cast::<[u32; 4]>().read();
            let buckets = hash.add(4 + 2 * filter_len as usize);
            Some(SymbolTable {
                entries: self.dynamic_address(DT_SYMTAB)? as *mut Elf64_Sym,
                names: self.dynamic_address(DT_STRTAB)? as *const c_char,
                buckets: slice::from_raw_parts(buckets, bucket_count as usize),
                hashes: buckets.add(bucket_count as usize).wrapping_sub(first_hashed as usize),
            })
        }
    }

    fn dynamic_address(&self, wanted: usize) -> Option<usize> {
        let span = self.span(self.headers_of(libc::PT_DYNAMIC).next()?);
        let count = span.len() / size_of::<[usize; 2]>();
        // SAFETY: the dynamic section is mapped, and each of its entries is a tag and a value.
        let entries = unsafe { slice::from_raw_parts(span.start as *const [usize; 2], count) };
        let mut entries = entries.iter().take_while(|[tag, _]| *tag != DT_NULL);
        let &[_, value] = entries.find(|[tag, _]| *tag == wanted)?;
        // glibc has added the bias already, unless the section is read-only.
        [value, self.bias.wrapping_add(value)].into_iter().find(|&it| self.segment_at(it).is_some())
    }

    fn headers_of(&self, kind: u32) -> impl Iterator<Item = &'static Elf64_Phdr> {
        self.headers.iter().filter(move |header| header.p_type == kind)
    }

    fn span(&self, header: &Elf64_Phdr) -> Range<usize> {
        let start = self.bias.wrapping_add(header.p_vaddr as usize);
        start..start + header.p_memsz as usize
    }
}

/// A note is three words (two lengths and a type), its owner's name, and its content.
fn note_owners(mut notes: &[u8], alignment: usize) -> impl Iterator<Item = &CStr> {
    const HEADER_LEN: usize = 12;
    iter::from_fn(move || {
        let word = |at: usize| Some(u32::from_ne_bytes(*notes.get(at..)?.first_chunk()?) as usize);
        let (name_end, content_len) = (HEADER_LEN + word(0)?, word(4)?);
        let owner = CStr::from_bytes_until_nul(notes.get(HEADER_LEN..name_end)?);
        let end = (name_end.next_multiple_of(alignment) + content_len).next_multiple_of(alignment);
        notes = notes.get(end..).unwrap_or_default();
        Some(owner.unwrap_or_default())
    })
}

/// The symbols that an object offers to the dynamic loader.
pub(crate) struct SymbolTable {
    entries: *mut Elf64_Sym,
    names: *const c_char,
    /// For each bucket, the index of its first entry, or 0.
    buckets: &'static [u32],
    /// For each entry in a bucket, its name's hash. The lowest bit marks the bucket's last.
    hashes: *const u32,
}

impl SymbolTable {
    /// Where the entries start.
    pub(crate) fn address(&self) -> usize {
        self.entries as usize
    }

    /// The names that it defines.
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static CStr> {
        self.buckets.iter().flat_map(|&first| self.bucket(first)).map(|entry| self.name(entry))
    }

    /// The entries that define `name`: one for each of its versions.
    pub(crate) fn definitions(&self, name: &CStr) -> impl Iterator<Item = *mut Elf64_Sym> {
        let step = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, step) as usize;
        let first = hash.checked_rem(self.buckets.len()).map_or(0, |index| self.buckets[index]);
        self.bucket(first).filter(move |&entry| self.name(entry) == name)
    }

    fn bucket(&self, first: u32) -> impl Iterator<Item = *mut Elf64_Sym> {
        // SAFETY: each entry in a bucket has a hash.
        let is_last = |index| unsafe { *self.hashes.wrapping_add(index) } & 1 != 0;
        let next = move |&index: &usize| (!is_last(index)).then_some(index + 1);
        iter::successors((first != 0).then_some(first as usize), next)
            .map(|index| self.entries.wrapping_add(index))
            // SAFETY: the hash table indexes the entries.
            .filter(|&entry| unsafe { (*entry).st_shndx } != 0)
    }

    fn name(&self, entry: *const Elf64_Sym) -> &'static CStr {
        // SAFETY: the entry is this table's, and its name is a C string in the string table.
        unsafe { CStr::from_ptr(self.names.add((*entry).st_name as usize)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libc_defines_getpid_at_the_address_that_the_loader_gives() {
        let (address, mut found) = (libc::getpid as *const () as usize, Vec::new());
        each_object(|object| {
            if let Some(table) = object.segment_at(address).and(object.symbols()) {
                // SAFETY: the entry is in a loaded object's table.
                let place =
                    |entry: *mut Elf64_Sym| object.bias + unsafe { (*entry).st_value } as usize;
                found.extend(table.definitions(c"getpid").map(place));
                assert!(table.names().any(|name| name == c"getpid"));
                assert_eq!(table.definitions(c"no_such_function").count(), 0);
                assert!(object.has_note(c"GNU") && !object.has_note(c"Go"));
            }
            ControlFlow::Continue(())
        });
        assert_eq!(found, [address]);
    }
}
