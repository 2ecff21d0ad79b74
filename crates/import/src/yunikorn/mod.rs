//! Reads YuniKorn's `queues.yaml`, alone or in its ConfigMap.

mod placement;

use allot_model::file::ParseError;
use allot_model::{Bound, Bounds, Order, Packing, PoolBounds, QueuePath, parse_duration};

use crate::access::Acl;
use crate::plan::{Plan, Queue, Settings};
use crate::resources::{CPU_AND_MEMORY, is_zero, proportions, resource};
use crate::tree::{Node, from_yaml};

/// The settings that a queue's children inherit.
#[derive(Clone)]
struct Heritage<'a> {
    order: Order,
    priority_first: bool,
    template: Option<&'a Node>,
}

struct Reader<'a> {
    plan: &'a mut Plan,
    preempts: bool,
}

pub fn read(documents: &Node, plan: &mut Plan) -> Result<(), ParseError> {
    let holders = holders(documents);
    // `yunikorn-configs` overrides `yunikorn-defaults`.
    let is_defaults = |owner: &Node| {
        owner.get("metadata").and_then(|it| it.get("name")).is_some_and(|name| name.says("yunikorn-defaults"))
    };
    let chosen = holders
        .iter()
        .min_by_key(|(owner, _)| is_defaults(owner))
        .and_then(|(_, data)| data.get("queues.yaml"));
    let Some(file) = chosen else { return read_bare(documents, plan) };
    for key in holders.iter().flat_map(|(_, data)| &data.children).filter(|key| !std::ptr::eq(*key, file)) {
        plan.leave_out(
            key,
            if key.is("queues.yaml") { "another is in force" } else { "it is no setting of queues" },
        );
    }
    read_bare(&from_yaml(&file.text, file.line)?, plan)
}

/// Finds each mapping that has a `queues.yaml`, and returns it after its parent.
fn holders(node: &Node) -> Vec<(&Node, &Node)> {
    let within =
        |child| if Node::get(child, "queues.yaml").is_some() { vec![(node, child)] } else { holders(child) };
    node.children.iter().flat_map(within).collect()
}

fn read_bare(documents: &Node, plan: &mut Plan) -> Result<(), ParseError> {
    let top = documents.children.iter().find(|document| document.get("partitions").is_some()).map(Node::mark);
    let partitions = top.map(|top| top.list("partitions")).unwrap_or_default();
    let default =
        partitions.iter().find(|partition| partition.get("name").is_some_and(|name| name.says("default")));
    let Some(&partition) = default.or(partitions.first()) else {
        return Err(documents.error("this is no fair-scheduler.xml or capacity-scheduler.xml, and it has none of the `partitions` of a queues.yaml"));
    };
    top.and_then(|top| top.get("checksum"));
    for other in partitions.iter().filter(|other| !std::ptr::eq(**other, partition)) {
        other.skip();
        plan.remark(
            other,
            format!(
                "the partition {:?} is left out: Kubernetes uses only one",
                other.get("name").map_or("", Node::value)
            ),
        );
    }
    plan.is_closed = true;
    let sorting = partition.get("nodesortpolicy").and_then(|policy| policy.get("type"));
    plan.packing =
        if sorting.is_some_and(|kind| kind.says("binpacking")) { Packing::Pack } else { Packing::Spread };
    let preempts = partition
        .get("preemption")
        .and_then(|it| it.get("enabled"))
        .is_none_or(|enabled| enabled.says("true"));

    let queues = partition.list("queues");
    let implied = Node::new("", partition.line, "");
    let (root, children) = match queues[..] {
        [root] if root.get("name").is_some_and(|name| name.says("root")) => (root, root.list("queues")),
        _ => (&implied, queues),
    };
    let mut reader = Reader { plan, preempts };
    reader.queue(
        root,
        &children,
        QueuePath::root(),
        Heritage { order: Order::Fifo, priority_first: true, template: None },
    )?;
    let mut own = reader.plan.queues.remove(&QueuePath::root()).unwrap_or_default();
    reader.limits(partition, &mut own.settings, true)?;
    if !preempts {
        own.settings.set_timeout("guarantee_timeout", None);
    }
    plan.queues.insert(QueuePath::root(), own);
    placement::read(partition, plan)?;
    documents
        .children
        .iter()
        .filter(|document| document.children.is_empty() && document.value().is_empty())
        .for_each(Node::skip);
    plan.leave_out_unread(documents);
    Ok(())
}

impl Reader<'_> {
    fn queue<'a>(
        &mut self,
        node: &'a Node,
        children: &[&'a Node],
        path: QueuePath,
        mut heritage: Heritage<'a>,
    ) -> Result<(), ParseError> {
        let is_root = path.depth() == 0;
        let is_parent = is_root | node.flag("parent") | !children.is_empty();
        let mut settings = self.settings(node, &mut heritage, is_parent, &path)?;
        settings.submit = node.get("submitacl").map(|acl| Acl::read(acl, self.plan));
        settings.admin = node.get("adminacl").map(|acl| Acl::read(acl, self.plan));
        self.limits(node, &mut settings, is_root)?;
        let mut template = None;
        if is_parent {
            heritage.template = node.get("childtemplate").or(heritage.template);
            template = Some(self.settings(
                heritage.template.unwrap_or(&Node::default()),
                &mut heritage.clone(),
                false,
                &path,
            )?);
        }
        self.plan.queues.insert(path.clone(), Queue { line: Some(node.line), settings, template });
        let mut paths = Vec::new();
        for child in children {
            let name = child.get("name").ok_or_else(|| child.error("a queue has no `name`"))?;
            let path = self.plan.declare(&path, name.value(), child)?;
            paths.push(path.clone());
            self.queue(child, &child.list("queues"), path, heritage.clone())?;
        }
        self.weigh(&paths);
        Ok(())
    }

    /// Sets weights in proportion to guarantees, because YuniKorn serves the sibling with the least of its
    /// guarantee.
    fn weigh(&mut self, siblings: &[QueuePath]) {
        let guarantees = Vec::from_iter(
            siblings.iter().map(|path| self.plan.queues[path].settings.bare.guaranteed.clone()),
        );
        let common = CPU_AND_MEMORY
            .into_iter()
            .find(|resource| guarantees.iter().all(|own| own.contains_key(resource)));
        let percentages = common.and_then(|resource| proportions(&guarantees, &resource)).unwrap_or_default();
        for (path, percent) in siblings.iter().zip(percentages) {
            // The weights average 1, which is the weight of an automatically created queue.
            self.plan.queues.entry(path.clone()).or_default().settings.weight =
                Some(percent / 100.0 * siblings.len() as f64);
        }
    }

    /// Reads the settings that a queue and a template both have.
    fn settings(
        &mut self,
        node: &Node,
        heritage: &mut Heritage,
        is_parent: bool,
        path: &QueuePath,
    ) -> Result<Settings, ParseError> {
        let mut settings = Settings { max_running_jobs: applications(node)?, ..Settings::default() };
        if let Some(resources) = node.get("resources") {
            settings.bare = PoolBounds {
                guaranteed: self.amounts(resources.get("guaranteed"))?,
                max: self.amounts(resources.get("max"))?,
            };
            self.plan.reconcile(&mut settings.bare, path, resources);
        }
        let property = |name| node.get("properties").and_then(|properties| properties.get(name));
        if let Some(policy) = property("application.sort.policy") {
            heritage.order = if policy.says("fair") { Order::Fair } else { Order::Fifo };
            if !["fair", "fifo", "stateaware"].iter().any(|known| policy.says(known)) {
                self.plan.leave_out(policy, "it is neither fifo nor fair");
            }
        }
        heritage.priority_first =
            property("application.sort.priority").map_or(heritage.priority_first, |it| !it.says("disabled"));
        if !is_parent {
            settings.order = heritage.order;
            settings.priority_first = heritage.priority_first;
        }
        if let Some(delay) = property("preemption.delay").filter(|_| self.preempts) {
            settings.set_timeout("guarantee_timeout", Some(delay.blame(parse_duration(delay.value()))?));
        }
        match property("preemption.policy").filter(|policy| !policy.says("default")) {
            Some(policy) if policy.says("disabled") => {
                drop(settings.preemption.insert("preemptable", false.into()))
            }
            Some(policy) => self
                .plan
                .leave_out(policy, "Allot has no fence: a starved queue takes from any that has borrowed"),
            None => {}
        }
        for (name, neutral) in [("priority.offset", "0"), ("priority.policy", "default")] {
            if let Some(given) = property(name).filter(|given| !given.says(neutral)) {
                self.plan.leave_out(
                    given,
                    "priorities order the jobs of one queue, and weights and guarantees order queues",
                );
            }
        }
        Ok(settings)
    }

    fn amounts(&mut self, node: Option<&Node>) -> Result<Bounds, ParseError> {
        let mut bounds = Bounds::new();
        for entry in node.iter().flat_map(|node| &node.children).map(Node::mark) {
            if entry.is("pods") {
                self.plan.leave_out(entry, "Allot has no limit on the number of tasks in a queue");
                continue;
            }
            let resource = resource(&entry.name, entry)?;
            let bound = entry.blame(Bound::parse(&resource, entry.value()))?;
            if entry.is("memory")
                && !is_zero(bound)
                && entry.value().bytes().all(|byte| byte.is_ascii_digit())
                && bound.of(0) < 16 << 20
            {
                self.plan.remark(entry, format!("`memory` is {0} bytes; if the file is from before YuniKorn 1.0, write {0}M, and `vcore` with an m", entry.value()));
            }
            bounds.insert(resource, bound);
        }
        Ok(bounds)
    }

    fn limits(&mut self, node: &Node, settings: &mut Settings, is_root: bool) -> Result<(), ParseError> {
        for limit in node.list("limits") {
            limit.get("limit");
            let jobs = applications(limit)?;
            let resources = limit.get("maxresources");
            let caps = self.amounts(resources)?;
            if let Some(groups) = limit.get("groups").filter(|_| !limit.list("groups").is_empty()) {
                self.plan.leave_out(groups, "Allot has no limit for a group; give the group a queue");
            }
            for user in limit.list("users") {
                let name = user.value();
                if name == "*" {
                    settings.user_max.extend(caps.clone());
                    settings.user_max_running_jobs = jobs.or(settings.user_max_running_jobs);
                    continue;
                }
                match jobs {
                    Some(jobs) if is_root => self.plan.limit_user(name, jobs, user),
                    Some(_) => self.plan.remark(user, format!("the `maxapplications` of {name:?} is left out: one user can have a limit of their own only at the root")),
                    None => {}
                }
                if let Some(resources) = resources {
                    self.plan.remark(resources, format!("the `maxresources` of {name:?} is left out: `user_max` holds for every user alike; give the user a queue"));
                }
            }
        }
        Ok(())
    }
}

/// Reads `maxapplications`, in which zero means no limit.
fn applications(node: &Node) -> Result<Option<u32>, ParseError> {
    Ok(node.get("maxapplications").map(Node::number).transpose()?.filter(|most| *most > 0))
}
