//! The endpoints through which halos, rings and epochs reach other ranks: one for each domain.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::sync::OnceCell;

use super::epoch::Mailboxes;
use super::pairing::RmaAddress;
use crate::job::Group;
use crate::job::group::health::NO_LIMIT;
use crate::{
    Access, Capabilities, Domain, Endpoint, EndpointBuilder, Error, ErrorKind, Immediate, Peer,
    ReceiveBuffers, Region, RemoteRegion, Result, background,
};

/// The untagged messages on a rail are an epoch's signals, which are small and few.
const MESSAGE_SIZE: usize = 64;
const RECEIVE_DEPTH: usize = 32;

pub(crate) struct Rail {
    endpoint: Endpoint,
    pub(crate) mailboxes: Mailboxes,
}

/// The rails that a group has opened. They last as long as it does, since an endpoint can cost 100 MB
/// and a tenth of a second, and shm's peers never forget one.
#[derive(Default)]
pub(crate) struct Rails(Mutex<Vec<(Domain, Arc<Opened>)>>);

type Opened = OnceCell<Arc<Rail>>;

/// Where a side that exposes no data is signalled: a word, and an immediate value.
#[derive(Clone)]
pub(crate) struct Doorbell {
    pub(crate) word: Region,
    pub(crate) rung: Arc<Immediate>,
}

impl Rail {
    /// The group's own endpoint if it is on `domain`, and else a shared one.
    pub(crate) async fn on(group: &Group, domain: &Domain) -> Result<Arc<Self>> {
        if domain != group.domain() {
            return Self::with_mailboxes(group, domain).await;
        }
        check(domain)?;
        Ok(Self::of(
            group.shared().endpoint.clone(),
            Mailboxes::default(),
        ))
    }

    /// A shared endpoint that is never the group's own, whose untagged messages are the user's.
    pub(crate) async fn with_mailboxes(group: &Group, domain: &Domain) -> Result<Arc<Self>> {
        let opened = group.shared().rails.entry(domain);
        let domain = domain.clone();
        // In the background, since all others wait for whoever opens it, who may not be polled again.
        let opening = background::spawn(async move {
            let rail = opened.get_or_try_init(|| Self::private(&domain, Endpoint::builder()));
            rail.await.cloned()
        });
        opening?.await?
    }

    /// An endpoint that nothing else uses.
    pub(crate) async fn private(domain: &Domain, builder: EndpointBuilder) -> Result<Arc<Self>> {
        check(domain)?;
        let receives = ReceiveBuffers::pooled(MESSAGE_SIZE, RECEIVE_DEPTH);
        let builder = builder.domain(domain).receive_buffers(receives);
        let endpoint = builder.open().await?;
        Ok(Self::of(endpoint.clone(), Mailboxes::owning(endpoint)))
    }

    #[inline]
    pub(crate) fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub(crate) fn rma_address(&self, region: RemoteRegion, immediate: &Immediate) -> RmaAddress {
        RmaAddress {
            provider: self.provider_name().to_owned(),
            address: self.endpoint.address().clone(),
            region,
            immediate: immediate.value() as u32,
        }
    }

    /// Its transfers have no time limit, since a rank that computes may take none of them in.
    pub(crate) fn reach(&self, rma_address: &RmaAddress) -> Result<Peer> {
        let (ours, theirs) = (self.provider_name(), &rma_address.provider);
        if ours != theirs {
            let cause = format!("one end is on {ours} and the other on {theirs}");
            return Err(Error::new(ErrorKind::InvalidInput, cause));
        }
        Ok(self
            .endpoint
            .insert(&rma_address.address)?
            .with_timeout(NO_LIMIT))
    }

    /// Reserves consecutive values, so that a peer need only be told the first.
    pub(crate) fn assign_immediates(&self, count: usize) -> Vec<Immediate> {
        // Two of these at once would keep spoiling each other's runs.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut run: Vec<Immediate> = Vec::new();
        while run.len() < count {
            let next = self.endpoint.domain().assign_protected_immediate();
            if run
                .last()
                .is_some_and(|last| last.value() + 1 != next.value())
            {
                run.clear();
            }
            run.push(next);
        }
        run
    }

    pub(crate) async fn doorbell(&self) -> Result<Doorbell> {
        // Some providers' atomics need the right to read as well.
        let word = self.endpoint.register(size_of::<u64>(), Access::READ_WRITE);
        Ok(Doorbell {
            word: word.await?,
            rung: Arc::new(self.endpoint.domain().assign_protected_immediate()),
        })
    }

    fn of(endpoint: Endpoint, mailboxes: Mailboxes) -> Arc<Self> {
        Arc::new(Self {
            endpoint,
            mailboxes,
        })
    }

    fn provider_name(&self) -> &str {
        self.endpoint.domain().provider().name()
    }
}

impl Rails {
    fn entry(&self, domain: &Domain) -> Arc<Opened> {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let known = all.iter().position(|(known, _)| known == domain);
        let position = known.unwrap_or_else(|| {
            all.push((domain.clone(), Arc::default()));
            all.len() - 1
        });
        Arc::clone(&all[position].1)
    }
}

fn check(domain: &Domain) -> Result<()> {
    let provider = domain.provider();
    if provider.endpoint_kind() == crate::EndpointKind::Reliable
        && provider.capabilities().contains(Capabilities::RMA)
    {
        return Ok(());
    }
    let cause = format!(
        "{provider} has no reliable endpoints with RMA; tcp;ofi_rxm, verbs;ofi_rxm and shm do"
    );
    Err(Error::new(ErrorKind::Unsupported, cause))
}
