//! An object's ops table, with some entries replaced by ours.

use std::cell::Cell;
use std::mem::MaybeUninit;
use std::sync::Arc;

use crate::Injector;

/// The object points to `ours`, which is how an entry finds the rest.
#[repr(C)]
pub(crate) struct Table<T> {
    ours: T,
    real: T,
    injector: Injector,
}

thread_local! {
    /// Providers call their own tables, and must then get their own entries.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

impl<T: Copy + Send + Sync + 'static> Table<T> {
    /// Points `slot` at a copy of its table, as `edit` leaves it.
    ///
    /// # Safety
    ///
    /// `slot` must be an object's pointer to an ops table, or null, and not in use meanwhile.
    pub(crate) unsafe fn install(injector: &Injector, slot: &mut *mut T, edit: fn(&mut T)) {
        if slot.is_null() {
            return;
        }
        // SAFETY: a table is its size and then optional functions, for which zeros are valid. Each
        // version of libfabric has its own size.
        let real = unsafe {
            let mut real = MaybeUninit::<T>::zeroed();
            let size = slot.cast::<usize>().read().min(size_of::<T>());
            real.as_mut_ptr().cast::<u8>().copy_from(slot.cast(), size);
            real.as_mut_ptr().cast::<usize>().write(size);
            real.assume_init()
        };
        let mut ours = real;
        edit(&mut ours);
        let table = Arc::new(Self {
            ours,
            real,
            injector: injector.clone(),
        });
        *slot = Arc::as_ptr(&table).cast_mut().cast();
        injector.state().tables.push(Box::new(table));
    }

    /// Runs one of our entries, giving it the real table, and the injector unless the provider is calling.
    ///
    /// # Safety
    ///
    /// `ours` must be as rule 2 says.
    pub(crate) unsafe fn enter<R>(
        ours: *mut T,
        entry: impl FnOnce(T, Option<&Injector>) -> R,
    ) -> R {
        // SAFETY: the caller's contract. Both are copied, since the entry may end the table's life.
        let (real, injector) = unsafe {
            let table = &*ours.cast::<Self>();
            (table.real, table.injector.clone())
        };
        let was_inside = IS_INSIDE.replace(true);
        let returned = entry(real, (!was_inside).then_some(&injector));
        IS_INSIDE.set(was_inside);
        returned
    }
}

/// Calls an entry of the real table.
macro_rules! call {
    ($entry:expr, $($argument:expr),*) => {
        match $entry {
            Some(entry) => entry($($argument),*),
            None => $crate::error(libc::ENOSYS) as _,
        }
    };
}
pub(crate) use call;
