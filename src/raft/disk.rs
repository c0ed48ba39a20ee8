//! The storage as a replica's parts share it, with its identity and the reason it last failed.

use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::model::Histogram;
use crate::storage::{Identity, Storage, offload};

pub(super) struct Disk {
    pub storage: Arc<dyn Storage>,
    pub sync_times: Mutex<Histogram>,
    identity: Mutex<Identity>,
    /// Held while the identity is being replaced.
    saving: tokio::sync::Mutex<()>,
    /// openraft turns errors into text, and their kind decides whether the node can recover.
    fault: Mutex<Option<io::Error>>,
}

impl Disk {
    pub async fn open(storage: Arc<dyn Storage>, node: u64) -> io::Result<Arc<Self>> {
        let identity = Mutex::new(offload(&storage, move |disk| disk.open(node)).await?);
        Ok(Arc::new(Self {
            storage,
            sync_times: Mutex::default(),
            identity,
            saving: Default::default(),
            fault: Mutex::new(None),
        }))
    }

    pub fn identity(&self) -> Identity {
        *self.identity.lock()
    }

    /// Changes the identity, which takes effect once it is durable.
    pub async fn update(
        self: &Arc<Self>,
        change: impl FnOnce(&mut Identity) + Send + 'static,
    ) -> io::Result<Identity> {
        let disk = self.clone();
        // A task, so that a caller who gives up cannot leave the file and the memory at odds.
        let update = tokio::spawn(async move {
            let _saving = disk.saving.lock().await;
            let mut identity = disk.identity();
            change(&mut identity);
            if identity != disk.identity() {
                offload(&disk.storage, move |storage| storage.save_identity(&identity)).await?;
                *disk.identity.lock() = identity;
            }
            Ok(identity)
        });
        update.await?
    }

    /// Passes on the result of a write, and remembers the first failure.
    pub fn noted<T>(&self, result: io::Result<T>) -> io::Result<T> {
        result.inspect_err(|error| {
            self.fault
                .lock()
                .get_or_insert_with(|| io::Error::new(error.kind(), error.to_string()));
        })
    }

    pub fn take_fault(&self) -> Option<io::Error> {
        self.fault.lock().take()
    }
}
