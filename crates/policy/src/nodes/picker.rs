//! Chooses the nodes and GPUs for a task or a gang.

use std::borrow::Cow;

use allot_model::{Name, NodeId, Packing, Resource};
use allot_state::WHOLE_GPU;
use rustc_hash::FxHashMap;

use super::domains::tightness;
use super::fragmentation::GpuWorkload;
use super::gang::{self, Unfit};
use super::index::Selection;
use super::node_info::NodeInfo;
use super::stranding::{Proportions, is_clearly_less};
use super::{GANGS_KEPT, PoolNodes, key, make_room};
use crate::need::{Need, Part};

/// Of the distinct free fractions of a GPU that are large enough, only this many of the smallest are scored.
const SHARED_GPUS_SCORED: usize = 32;
/// Of the distinct amounts of free CPU that are enough, only this many of the smallest are scored.
const CPU_AMOUNTS_SCORED: usize = 8;

/// The node and GPUs on which one task fits.
#[derive(Clone, Copy)]
pub(crate) struct Fit {
    /// The offset of the task's [`Part`].
    pub(crate) offset: u32,
    pub(crate) node: NodeId,
    pub(crate) devices: u64,
}

/// The nodes of one reservation, each as it will be once the reserver has started.
pub(crate) type ReservedNodes = FxHashMap<NodeId, NodeInfo>;

/// Chooses among a pool's free resources, leaving out those that are reserved.
#[derive(Clone, Copy)]
pub(crate) struct Picker<'a> {
    pub(crate) nodes: &'a PoolNodes,
    /// One entry for each of the pool's two possible reservations.
    reserved: [Option<&'a ReservedNodes>; 2],
}

impl PoolNodes {
    pub(crate) fn picker(&self) -> Picker<'_> {
        self.picker_excluding([None; 2])
    }

    pub(crate) fn picker_excluding<'a>(&'a self, reserved: [Option<&'a ReservedNodes>; 2]) -> Picker<'a> {
        Picker { nodes: self, reserved }
    }

    /// Finds where the task will fit once the stopping tasks are gone.
    pub(crate) fn find_projected(&self, part: &Part) -> Option<Fit> {
        let fit = |&(.., node): &(u64, u64, NodeId)| {
            let info = self.info(node).filter(|info| info.spec.passes(&part.filter))?;
            Some(Fit { offset: part.offset, node, devices: info.projected_fit(part.size())? })
        };
        let mut with_stopping = self.by_projected_free.range(key(&part.request, NodeId(0))..);
        with_stopping.find_map(fit).or_else(|| self.picker().best_fit(part))
    }
}

impl<'a> Picker<'a> {
    pub(crate) fn fits(self, need: &Need) -> bool {
        need.one_task().map_or_else(|| self.gang(need).is_some(), |part| self.best_fit(part).is_some())
    }

    /// Chooses the fullest node on which the task fits, so that large gaps remain for large tasks.
    pub(crate) fn best_fit(self, part: &Part) -> Option<Fit> {
        let fit = |node| self.on(node, part);
        self.nodes.select(&part.filter, |nodes| nodes.fullest(&part.request).find_map(fit))
    }

    /// Chooses the emptiest node on which the task fits.
    pub(crate) fn worst_fit(self, part: &Part) -> Option<Fit> {
        let fit = |node| self.on(node, part);
        self.nodes.select(&part.filter, |nodes| nodes.emptiest(&part.request).find_map(fit))
    }

    /// Chooses a node according to the pool's `packing`.
    pub(crate) fn choose(self, part: &Part, workload: &GpuWorkload) -> Option<Fit> {
        let request = &part.request;
        self.nodes.select(&part.filter, |nodes| match self.nodes.packing {
            // On a reserved node, the GPU that the index lists may be reserved while another is spare. Then no
            // node may be scored, though the task fits.
            Packing::Pack => self.least_fragmenting(nodes, part, workload).or_else(|| {
                nodes
                    .grants(request.get(&Resource::Gpu))
                    .find_map(|grant| self.least_stranding(nodes, grant, part))
            }),
            Packing::Spread => {
                let whole = |node| self.on_gpus_with(WHOLE_GPU, node, part);
                nodes.emptiest(request).find_map(|node| whole(node).or_else(|| self.on(node, part)))
            }
        })
    }

    /// Fits the task on `node`, if that passes the task's filter and has enough free.
    pub(crate) fn at(self, node: NodeId, part: &Part) -> Option<Fit> {
        self.nodes.info(node).filter(|info| info.spec.passes(&part.filter)).and_then(|_| self.on(node, part))
    }

    /// Finds a fit for every member of the gang, or returns `None`.
    pub(crate) fn gang(self, need: &Need) -> Option<Vec<Fit>> {
        need.within
            .as_ref()
            .map_or_else(|| self.arrange(need), |label| self.in_tightest_domain(need, label))
            .ok()
    }

    fn arrange(self, need: &Need) -> Result<Vec<Fit>, Unfit> {
        let pool = self.nodes;
        if !need.total.fits_in(&pool.table.free) {
            return Err(Unfit::Proven);
        }
        gang::arrange(need, pool.packing, &mut pool.searches.borrow_mut(), |part| {
            let info = |node| Some((node, self.spare(node, part)?));
            pool.select(&part.filter, |nodes| match pool.packing {
                Packing::Pack => gang::candidates(need, part, nodes.fullest(&part.request).filter_map(info)),
                Packing::Spread => {
                    gang::candidates(need, part, nodes.emptiest(&part.request).filter_map(info))
                }
            })
        })
    }

    /// A gang that fitted in no domain tries again only in those that have changed since.
    fn in_tightest_domain(self, need: &Need, label: &Name) -> Result<Vec<Fit>, Unfit> {
        let pool = self.nodes;
        let failed_at = pool.without_domain.borrow().get(need).copied();
        let found = pool.with_domains(label, |domains| {
            let large =
                domains.tightest_first(tightness(&need.total)).filter(|(_, it)| need.total.fits_in(&it.free));
            let changed = large.filter(|(_, domain)| failed_at < Some(domain.changed_at));
            gang::first_found(changed.map(|(value, _)| self.arrange(&need.in_domain(value))))
        });
        if matches!(found, Err(Unfit::Proven)) && self.reserved.iter().all(Option::is_none) {
            make_room(&mut pool.without_domain.borrow_mut(), GANGS_KEPT)
                .insert(need.clone(), pool.table.position());
        }
        found
    }

    /// Among the fullest nodes with this GPU grant, chooses the one on which the task strands least. An idle node
    /// never beats a fuller one, so that it stays whole for a large task, or can be removed.
    fn least_stranding(self, nodes: Selection, grant: u64, part: &Part) -> Option<Fit> {
        let (table, request) = (&self.nodes.table, &part.request);
        let proportions = Proportions::of(table.capacity.minus(&table.free).plus(request));
        let (ideal, wants_most_memory) =
            (proportions.ideal_loss(request), proportions.is_memory_heavy(request));
        let fit = |node| self.on(node, part);
        let fits = nodes.by_free_cpu(grant, request).filter_map(|mut by_memory| {
            if wants_most_memory { by_memory.rev().find_map(fit) } else { by_memory.find_map(fit) }
        });
        let mut best = None::<(f64, Fit)>;
        for fit in fits.take(CPU_AMOUNTS_SCORED) {
            let info = table.get(fit.node)?;
            let loss = proportions.loss(&info.free, info.size(), request);
            if best.is_none_or(|(least, _)| is_clearly_less(loss, least) && info.free != *info.size()) {
                best = Some((loss, fit));
                if !is_clearly_less(ideal, loss) {
                    break;
                }
            }
        }
        best.map(|(_, fit)| fit)
    }

    /// Scores only the fullest and the emptiest node for each GPU grant, so the cost does not grow with the
    /// pool. Returns `None` if no task wants a GPU.
    fn least_fragmenting(self, nodes: Selection, part: &Part, workload: &GpuWorkload) -> Option<Fit> {
        let request = &part.request;
        let gpus = request.get(&Resource::Gpu);
        if workload.is_empty() {
            return None;
        }
        // A node with no free GPU cannot strand one.
        if gpus == 0
            && let Some(fit) = self.least_stranding(nodes, 0, part)
        {
            return Some(fit);
        }
        let ends = |grant: u64| {
            let fit = |node| self.on_gpus_with(grant.min(WHOLE_GPU), node, part);
            let fullest = nodes.rising(grant, request).find_map(fit)?;
            let emptiest = nodes.rising(grant, request).rev().find_map(fit);
            Some([Some(fullest), emptiest.filter(|emptiest| emptiest.node != fullest.node)])
        };
        let shared = nodes.grants(gpus).take_while(|grant| *grant < WHOLE_GPU).filter_map(ends);
        let fits = shared.take(SHARED_GPUS_SCORED).chain(nodes.grants(gpus.max(WHOLE_GPU)).filter_map(ends));
        let loss =
            |fit: &Fit| self.nodes.info(fit.node).map(|info| workload.loss(info, request, fit.devices));
        fits.flatten().flatten().min_by_key(loss)
    }

    fn on(self, node: NodeId, part: &Part) -> Option<Fit> {
        self.on_gpus_with(0, node, part)
    }

    fn on_gpus_with(self, free: u64, node: NodeId, part: &Part) -> Option<Fit> {
        Some(Fit { offset: part.offset, node, devices: self.spare(node, part)?.fit_on(part.size(), free)? })
    }

    /// The node without its reserved resources. Returns `None` if a reservation leaves too little for the part, as most
    /// do, so that the node need not be copied.
    fn spare(self, node: NodeId, part: &Part) -> Option<Cow<'a, NodeInfo>> {
        let later = self.reserved.iter().flatten().filter_map(|reserved| reserved.get(&node));
        if later.clone().any(|later| !part.request.fits_in(&later.projected_free())) {
            return None;
        }
        let now = Cow::Borrowed(self.nodes.info(node)?);
        Some(later.fold(now, |info, later| Cow::Owned(info.excluding(later))))
    }
}
