//! Finds and rewrites the imports of libfabric's shared objects, in their global offset tables.
//!
//! Everything here is as the ELF specification lays it out, and is read from the dynamic loader.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{ptr, slice};

use fabric_sys::Library;
use rustix::mm::{MprotectFlags, mprotect};

use crate::mem::page_size;

const DT_NULL: i64 = 0;
const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_JMPREL: i64 = 23;

/// `Elf64_Dyn`.
#[repr(C)]
struct Dynamic {
    tag: i64,
    value: u64,
}

/// A word in which the loader keeps the address of another object's function.
pub(super) struct Import<'a> {
    pub(super) name: &'a CStr,
    slot: &'a AtomicUsize,
    object: &'a Object<'a>,
}

struct Object<'a> {
    base: usize,
    segments: &'a [libc::Elf64_Phdr],
}

/// Calls `visitor` for each import of libfabric, and of each provider that it has loaded from a file.
pub(super) fn visit(library: &Library, mut visitor: impl FnMut(Import<'_>)) {
    struct Search<'a> {
        libfabric: usize,
        found: Vec<Object<'a>>,
    }
    unsafe extern "C" fn collect(
        info: *mut libc::dl_phdr_info,
        _: usize,
        search: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes the description of a loaded object, and what it was given below.
        let (path, object, search) = unsafe {
            let object = Object {
                base: (*info).dlpi_addr as usize,
                segments: slice::from_raw_parts((*info).dlpi_phdr, (*info).dlpi_phnum.into()),
            };
            let path = CStr::from_ptr((*info).dlpi_name).to_bytes();
            (path, object, &mut *search.cast::<Search<'_>>())
        };
        let file = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        // The one that was loaded may stand in for the real library.
        if object.holds(search.libfabric)
            || file.starts_with(b"libfabric.so")
            || file.ends_with(b"-fi.so")
        {
            search.found.push(object);
        }
        0
    }
    let mut search = Search {
        libfabric: library.fi_version as usize,
        found: Vec::new(),
    };
    // SAFETY: the callback takes a `Search`. libfabric is never unloaded, and it unloads a provider only as
    // it starts or ends.
    unsafe {
        libc::dl_iterate_phdr(Some(collect), (&raw mut search).cast());
        (search.found.iter()).for_each(|object| object.visit(&mut visitor));
    }
}

impl Object<'_> {
    fn segments(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        let of_kind = self.segments.iter().filter(move |one| one.p_type == kind);
        of_kind.map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    fn holds(&self, address: usize) -> bool {
        (self.segments(libc::PT_LOAD)).any(|segment| segment.contains(&address))
    }

    /// # Safety
    ///
    /// The object is loaded.
    unsafe fn visit(&self, visitor: &mut impl FnMut(Import<'_>)) {
        let Some(dynamic) = self.segments(libc::PT_DYNAMIC).next() else {
            return;
        };
        let count = dynamic.len() / size_of::<Dynamic>();
        // SAFETY: the segment is an array of these.
        let entries = unsafe { slice::from_raw_parts(pointer::<Dynamic>(dynamic.start), count) };
        let value = |tag| {
            let mut entries = entries.iter().take_while(|entry| entry.tag != DT_NULL);
            Some(entries.find(|entry| entry.tag == tag)?.value as usize)
        };
        // glibc has made these absolute, and musl has not.
        let address = |tag| value(tag).map(|at| if self.holds(at) { at } else { self.base + at });
        let (Some(symbols), Some(names)) = (address(DT_SYMTAB), address(DT_STRTAB)) else {
            return;
        };
        for (table, size) in [(DT_JMPREL, DT_PLTRELSZ), (DT_RELA, DT_RELASZ)] {
            let Some((table, size)) = address(table).zip(value(size)) else {
                continue;
            };
            let count = size / size_of::<libc::Elf64_Rela>();
            // SAFETY: the loader has followed these tables too. Each relocation that names another
            // object's function with no addend is an aligned word, which holds its address.
            unsafe {
                for relocation in slice::from_raw_parts(pointer::<libc::Elf64_Rela>(table), count) {
                    let index = (relocation.r_info >> 32) as usize;
                    let symbol = &*pointer::<libc::Elf64_Sym>(symbols).add(index);
                    if index != 0 && symbol.st_shndx == 0 && relocation.r_addend == 0 {
                        let name = pointer::<c_char>(names).add(symbol.st_name as usize);
                        visitor(Import {
                            name: CStr::from_ptr(name),
                            slot: &*pointer(self.base + relocation.r_offset as usize),
                            object: self,
                        });
                    }
                }
            }
        }
    }
}

impl Import<'_> {
    /// Says whether the import is now bound to `function`. It leaves one alone that somebody else has
    /// rewritten, as a second copy of this library would have.
    ///
    /// # Safety
    ///
    /// `function` must be able to take the place of the import.
    pub(super) unsafe fn bind_to(&self, function: *const c_void) -> bool {
        let (current, function) = (
            self.slot.load(Ordering::Relaxed),
            function.expose_provenance(),
        );
        // Until its first use, an import may lead to a stub within its own object.
        if current == function || !self.object.holds(current) && !is_exported(current) {
            return current == function;
        }
        let page_of = |address: usize| address - address % page_size();
        let page = page_of(self.slot.as_ptr().addr());
        let is_read_only = (self.object.segments(libc::PT_GNU_RELRO))
            .any(|range| (page_of(range.start)..page_of(range.end)).contains(&page));
        // SAFETY: the page holds only data, and gets back the protection that the loader gave it.
        let protect = |flags| unsafe { mprotect(pointer(page), page_size(), flags).is_ok() };
        if is_read_only && !protect(MprotectFlags::READ | MprotectFlags::WRITE) {
            return false;
        }
        self.slot.store(function, Ordering::Release);
        if is_read_only {
            protect(MprotectFlags::READ);
        }
        true
    }
}

/// Whether the loader could have put this address into an import.
fn is_exported(address: usize) -> bool {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` accepts any address, and all zeros is a valid `Dl_info`.
    unsafe {
        libc::dladdr(pointer(address), info.as_mut_ptr());
        info.assume_init().dli_saddr.addr() == address
    }
}

fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}
