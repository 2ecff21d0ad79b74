//! Data locality: which nodes probably have which blobs in their caches.
//!
//! Locality chooses only among nodes on which the task fits now, so it changes neither whose task starts nor
//! when.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;

use allot_model::{Digest, Input, NodeId, Packing, Resource};
use allot_state::Blobs;
use rustc_hash::FxHashMap;

use crate::need::Part;
use crate::nodes::picker::{Fit, Picker};

/// At most this many nodes that have the blob are considered, and this many with free resources, which bounds
/// the cost of a placement.
const NODES_LOOKED_AT: usize = 64;
const LARGEST_INPUTS: usize = 4;

#[derive(Default)]
pub(crate) struct Locality {
    by_node: FxHashMap<NodeId, Arc<[Digest]>>,
    pairs: BTreeSet<(Digest, NodeId)>,
}

impl Locality {
    pub(super) fn read_node(&mut self, id: NodeId, cached: Option<&Arc<[Digest]>>) {
        let cached = cached.filter(|cached| !cached.is_empty());
        if self.by_node.get(&id) == cached {
            return;
        }
        for digest in self.by_node.remove(&id).as_deref().unwrap_or_default() {
            self.pairs.remove(&(*digest, id));
        }
        if let Some(cached) = cached {
            self.pairs.extend(cached.iter().map(|digest| (*digest, id)));
            self.by_node.insert(id, cached.clone());
        }
    }

    /// The node on which the task fits that has the most bytes of its inputs, if any has some. The fullest
    /// node wins a tie. Locality is ignored for GPU tasks and in pools that spread, where packing matters
    /// more.
    pub(super) fn best(&self, inputs: &[Input], part: &Part, picker: Picker, blobs: &Blobs) -> Option<Fit> {
        if picker.nodes.packing == Packing::Spread || part.request.get(&Resource::Gpu) > 0 {
            return None;
        }
        let with_size = |input: &Input| Some((blobs.get(input.digest)?.size, input.digest));
        let mut sized = Vec::from_iter(inputs.iter().filter_map(with_size));
        sized.sort_unstable_by(|a, b| b.cmp(a));
        sized.dedup();
        sized.truncate(LARGEST_INPUTS);
        let (_, largest) = *sized.first()?;
        let with_blob = self.pairs.range((largest, NodeId(0))..=(largest, NodeId(u32::MAX)));
        let mut nodes = picker.nodes.fullest(part, NODES_LOOKED_AT);
        nodes.extend(with_blob.map(|(_, node)| *node).take(NODES_LOOKED_AT));
        let cached_bytes = |node| {
            let cached = sized.iter().filter(|(_, digest)| self.pairs.contains(&(*digest, node)));
            cached.map(|(size, _)| size).sum::<u64>()
        };
        let scored = nodes.into_iter().filter_map(|node| Some((cached_bytes(node), picker.at(node, part)?)));
        scored.filter(|(bytes, _)| *bytes > 0).min_by_key(|(bytes, _)| Reverse(*bytes)).map(|(_, fit)| fit)
    }
}
