//! A BPF map with its key and value types.

use super::{bytes_of, from_bytes};
use anyhow::{Context, Result};
use libbpf_rs::{ErrorKind, MapCore, MapFlags, MapHandle, libbpf_sys};
use plain::Plain;
use std::marker::PhantomData;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

pub struct Map<K, V> {
    handle: MapHandle,
    types: PhantomData<(K, V)>,
}

impl<K: Plain, V: Plain> Map<K, V> {
    pub(super) fn new(handle: MapHandle) -> Self {
        Self {
            handle,
            types: PhantomData,
        }
    }

    fn descriptor(&self) -> RawFd {
        self.handle.as_fd().as_raw_fd()
    }

    pub fn get(&self, key: &K) -> Option<V> {
        Some(from_bytes(
            &self.handle.lookup(bytes_of(key), MapFlags::ANY).ok()??,
        ))
    }

    pub fn per_cpu(&self, key: &K) -> Vec<V> {
        let values = self.handle.lookup_percpu(bytes_of(key), MapFlags::ANY);
        values
            .ok()
            .flatten()
            .unwrap_or_default()
            .iter()
            .map(|bytes| from_bytes(bytes))
            .collect()
    }

    pub fn set(&self, key: &K, value: &V) -> Result<()> {
        self.update(key, value, MapFlags::ANY)
    }

    /// Fails if the key exists.
    pub fn add(&self, key: &K, value: &V) -> Result<()> {
        self.update(key, value, MapFlags::NO_EXIST)
    }

    fn update(&self, key: &K, value: &V, flags: MapFlags) -> Result<()> {
        let mut tries = 0;
        loop {
            match self.handle.update(bytes_of(key), bytes_of(value), flags) {
                // A map without preallocation refills its free list a moment later.
                Err(error) if error.kind() == ErrorKind::OutOfMemory && tries < 50 => tries += 1,
                result => {
                    return result.with_context(|| {
                        format!("cannot update the BPF map {:?}", self.handle.name())
                    });
                }
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }

    pub fn take(&self, key: &K) -> Option<V> {
        match self.handle.lookup_and_delete(bytes_of(key)) {
            Ok(value) => Some(from_bytes(&value?)),
            // Before Linux 5.14, a hash map needs two calls.
            Err(_) => (self.get(key)).filter(|_| self.handle.delete(bytes_of(key)).is_ok()),
        }
    }

    /// Every entry of a hash map. libbpf-rs's own iterator stops at the first short batch.
    pub fn entries(&self) -> Result<Vec<(K, V)>> {
        const BATCH: usize = 1024;
        let mut keys = vec![0u8; BATCH * size_of::<K>()];
        let mut values = vec![0u8; BATCH * size_of::<V>()];
        let mut entries = Vec::new();
        let mut position = 0u64;
        let mut first = true;
        loop {
            let mut count = BATCH as u32;
            let token = (&raw mut position).cast();
            // SAFETY: the buffers hold `count` keys and values, and a hash map's token is 4 bytes.
            let result = unsafe {
                libbpf_sys::bpf_map_lookup_batch(
                    self.descriptor(),
                    if first { std::ptr::null_mut() } else { token },
                    token,
                    keys.as_mut_ptr().cast(),
                    values.as_mut_ptr().cast(),
                    &mut count,
                    std::ptr::null(),
                )
            };
            if result != 0 && result != -libc::ENOENT {
                return Err(std::io::Error::from_raw_os_error(-result))
                    .with_context(|| format!("cannot read the BPF map {:?}", self.handle.name()));
            }
            let pairs = keys
                .chunks(size_of::<K>())
                .zip(values.chunks(size_of::<V>()));
            entries.extend(
                pairs
                    .take(count as usize)
                    .map(|(key, value)| (from_bytes(key), from_bytes(value))),
            );
            if result != 0 {
                return Ok(entries);
            }
            first = false;
        }
    }
}
