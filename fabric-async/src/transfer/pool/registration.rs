//! A pool's registrations with domains, and the proof that they give.
//!
//! The library drops the owner of registered memory only once neither the provider nor a peer can touch it. So the pages of
//! a chunk that ends without an answer are given to that owner, and the registration is retired. They come back when it goes.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use tokio::sync::OnceCell;

use super::{Inner, Pool};
use crate::device::DeviceRegion;
use crate::net::Link;
use crate::{Access, Capabilities, Domain, Region, RemoteRegion, Result, Revocation};

/// Peers only ever read a source. A destination reads for itself, so no key allows a write.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::transfer) enum Role {
    Source,
    Destination,
}

/// A rail, as pools see it. What they keep for it alone goes when it does.
pub(in crate::transfer) struct Site {
    pub(in crate::transfer) link: Link,
    pools: Mutex<Vec<Weak<Inner>>>,
    identity: Arc<()>,
}

#[derive(Default)]
pub(super) struct Registrations(Mutex<Vec<Arc<Slot>>>);

/// What a pool keeps for one role in one scope.
pub(super) struct Slot {
    scope: Scope,
    role: Role,
    /// `None` for device memory that the domain cannot reach.
    registration: OnceCell<Option<Arc<Registration>>>,
    pub(super) staging: OnceCell<Pool>,
}

/// Registering with a card is slow, so its rails share that. Elsewhere it is cheap, and no rail waits for another's proof.
#[derive(Clone)]
pub(super) enum Scope {
    Rail(Arc<()>),
    Card(Domain),
}

pub(in crate::transfer) struct Registration {
    pub(in crate::transfer) region: Registered,
    unproven: Arc<Mutex<Vec<Box<dyn Send>>>>,
    pool: Weak<Inner>,
    is_retired: AtomicBool,
}

pub(in crate::transfer) enum Registered {
    Host(Region),
    Device(DeviceRegion),
}

/// Keeps pages, in `T`, while a provider or a peer may be touching them. If it is dropped before it is
/// [proven](Self::prove), they are kept for as long as the registration is.
pub(in crate::transfer) struct Unproven<T: Send + 'static> {
    registration: Arc<Registration>,
    pages: Option<T>,
}

impl Site {
    pub(in crate::transfer) fn new(link: Link) -> Self {
        Self {
            link,
            pools: Mutex::default(),
            identity: Arc::default(),
        }
    }

    pub(super) fn own_scope(&self) -> Scope {
        Scope::Rail(Arc::clone(&self.identity))
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for pool in std::mem::take(&mut *lock(&self.pools))
            .iter()
            .filter_map(Weak::upgrade)
        {
            pool.registrations
                .remove(|slot| slot.scope == self.own_scope());
        }
    }
}

impl PartialEq for Scope {
    fn eq(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Rail(one), Self::Rail(other)) => Arc::ptr_eq(one, other),
            (Self::Card(one), Self::Card(other)) => one == other,
            _ => false,
        }
    }
}

impl Registrations {
    fn remove(&self, is_due: impl Fn(&Slot) -> bool) {
        // They are dropped after the lock.
        let _removed = Vec::from_iter(lock(&self.0).extract_if(.., |slot| is_due(slot)));
    }
}

impl Pool {
    pub(super) fn slot(&self, site: &Site, scope: Scope, role: Role) -> Arc<Slot> {
        let mut slots = lock(&self.0.registrations.0);
        if let Some(slot) = slots
            .iter()
            .find(|slot| slot.role == role && slot.scope == scope)
        {
            return Arc::clone(slot);
        }
        let mut pools = lock(&site.pools);
        pools.retain(|pool| pool.strong_count() > 0 && pool.as_ptr() != Arc::as_ptr(&self.0));
        pools.push(Arc::downgrade(&self.0));
        let slot = Arc::new(Slot {
            scope,
            role,
            registration: OnceCell::new(),
            staging: OnceCell::new(),
        });
        slots.push(Arc::clone(&slot));
        slot
    }

    /// The pool's registration on a rail. `None` means that its memory is on a device that the rail cannot reach.
    pub(in crate::transfer) async fn register(
        &self,
        site: &Site,
        role: Role,
    ) -> Result<Option<Arc<Registration>>> {
        let domain = site.link.peer()?.domain().unscoped();
        let is_card =
            domain.provider().is_hardware() && domain.revocation() == Revocation::Immediate;
        let scope = if is_card {
            Scope::Card(domain.clone())
        } else {
            site.own_scope()
        };
        let register = || async {
            let access = if role == Role::Source {
                Access::READ
            } else {
                Access::empty()
            };
            let (unproven, memory) = (Arc::<Mutex<Vec<Box<dyn Send>>>>::default(), &self.0.memory);
            // SAFETY: we use the region only under an `Unproven`, which holds the pages that it is used for. A peer gets
            // a key only for reading, and is trusted to run this protocol: it reads what it is lent, and then answers.
            let region = match unsafe { memory.share_host(Arc::clone(&unproven)) } {
                Some(host) => Some(Registered::Host(site.link.register(host, access).await?)),
                None if !domain
                    .provider()
                    .capabilities()
                    .contains(Capabilities::HMEM) =>
                {
                    None
                }
                None => {
                    let device = memory
                        .share_device(Arc::clone(&unproven))
                        .expect("it is not host memory");
                    let direct = site.link.register(device, access).await;
                    (direct
                        .inspect_err(|reason| tracing::debug!(%reason, "a pool is staged"))
                        .ok())
                    .map(Registered::Device)
                }
            };
            let (pool, is_retired) = (Arc::downgrade(&self.0), AtomicBool::new(false));
            Ok(region.map(|region| {
                Arc::new(Registration {
                    region,
                    unproven,
                    pool,
                    is_retired,
                })
            }))
        };
        self.slot(site, scope, role)
            .registration
            .get_or_try_init(register)
            .await
            .cloned()
    }
}

impl Registration {
    pub(in crate::transfer) fn remote(&self) -> RemoteRegion {
        match &self.region {
            Registered::Host(region) => region.remote(),
            Registered::Device(region) => region.remote(),
        }
    }

    pub(in crate::transfer) fn keep<T: Send>(self: &Arc<Self>, pages: T) -> Unproven<T> {
        Unproven {
            registration: Arc::clone(self),
            pages: Some(pages),
        }
    }
}

impl<T: Send + 'static> Unproven<T> {
    /// Whether other pages wait for the end of its registration, and so for this.
    pub(in crate::transfer) fn delays_proof(&self) -> bool {
        self.registration.is_retired.load(Ordering::Relaxed)
    }

    /// The provider's completion, or the peer's answer, has shown that the pages are touched no more.
    pub(in crate::transfer) fn prove(mut self) -> T {
        self.pages.take().expect("it is proven once")
    }
}

impl<T: Send + 'static> Drop for Unproven<T> {
    fn drop(&mut self) {
        let Some(pages) = self.pages.take() else {
            return;
        };
        lock(&self.registration.unproven).push(Box::new(pages));
        self.registration.is_retired.store(true, Ordering::Relaxed);
        let is_ours = |slot: &Slot| matches!(slot.registration.get(), Some(Some(one)) if Arc::ptr_eq(one, &self.registration));
        if let Some(pool) = self.registration.pool.upgrade() {
            pool.registrations.remove(is_ours);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
