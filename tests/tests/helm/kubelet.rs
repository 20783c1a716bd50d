//! Plays the scheduler and the kubelet for one namespace: each pod's container becomes a process, with the arguments,
//! environment and files that the API server gives it and no others. Two things are translated. Mounts are put under
//! a folder, and each pod has a loopback address of its own in place of 0.0.0.0. A `preStop` sleep is skipped.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::process::{Command, ExitStatus};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use reqwest::Method;
use serde_json::{Value as Json, json};
use tempfile::TempDir;
use tidemark_tests::{HTTP, Output};

use crate::cluster::{Cluster, Process, items, name, private_address, role, selects, text};
use crate::tools::{binary, run};

/// A container, from its start.
#[derive(Clone)]
pub struct Run {
    pub pod: Json,
    pub address: Ipv4Addr,
    pub pid: u32,
    pub environment: BTreeMap<String, String>,
    /// Whether a NetworkPolicy that allows some egress selected it when it started.
    pub had_egress: bool,
    pub exit: Option<(ExitStatus, String)>,
}

impl Run {
    pub fn container(&self) -> &Json {
        &self.pod["spec"]["containers"][0]
    }

    /// `port` is a port's name, as in a probe or a Service.
    pub fn url(&self, port: &Json, path: &str) -> String {
        let found = items(&self.container()["ports"]).iter().find(|declared| declared["name"] == *port);
        format!("http://{}:{}{path}", self.address, found.expect("the port is declared")["containerPort"])
    }

    /// As `kubectl exec POD -- tidemark ARGUMENTS`.
    pub async fn exec(&self, arguments: &[&str]) -> Output {
        run(tokio::process::Command::new(binary()).args(arguments).env_clear().envs(&self.environment)).await
    }

    async fn passes(&self, probe: &str) -> bool {
        let request = &self.container()[probe]["httpGet"];
        request.is_null() || {
            let response = HTTP.get(self.url(&request["port"], text(&request["path"]))).send().await;
            response.is_ok_and(|response| response.status().is_success())
        }
    }
}

struct Container {
    /// Its place in [`Kubelet::runs`].
    index: usize,
    process: Process,
    is_ready: bool,
    was_asked_to_stop: bool,
    _mounts: TempDir,
}

pub struct Kubelet<'a> {
    cluster: &'a Cluster,
    namespace: String,
    /// While set, only the pods of hooks are scheduled.
    pub is_cordoned: Cell<bool>,
    runs: RefCell<Vec<Run>>,
}

impl<'a> Kubelet<'a> {
    pub fn new(cluster: &'a Cluster, namespace: &str) -> Self {
        Self {
            cluster,
            namespace: namespace.to_owned(),
            is_cordoned: Cell::default(),
            runs: RefCell::default(),
        }
    }

    /// Every container so far, in the order of their starts.
    pub fn runs(&self) -> Vec<Run> {
        self.runs.borrow().clone()
    }

    pub fn running(&self, wanted: &str) -> Vec<Run> {
        self.runs().into_iter().filter(|run| run.exit.is_none() && role(&run.pod) == wanted).collect()
    }

    /// Runs pods until `story` ends.
    pub async fn during(&self, story: impl Future<Output = ()>) {
        tokio::select! {
            () = story => {}
            never = self.serve() => match never {},
        }
    }

    fn path(&self, rest: &str) -> String {
        format!("/api/v1/namespaces/{}/{rest}", self.namespace)
    }

    /// The pod may be gone, or be another of that name. The next round sees that.
    async fn tell(&self, method: Method, pod: &Json, suffix: &str, body: Json) {
        let path = self.path(&format!("pods/{}{suffix}", name(pod)));
        let (status, answer) = self.cluster.send(method, &path, &body).await;
        assert!(matches!(status, 200 | 201 | 404 | 409), "{path}: {answer}");
    }

    async fn serve(&self) -> Infallible {
        let mut containers = BTreeMap::new();
        loop {
            for pod in self.cluster.list(&self.path("pods")).await {
                let uid = text(&pod["metadata"]["uid"]).to_owned();
                let is_leaving = !pod["metadata"]["deletionTimestamp"].is_null();
                let has_ended = match containers.get_mut(&uid) {
                    Some(container) => self.tend(&pod, container, is_leaving).await,
                    None if is_leaving => true,
                    None => {
                        containers.extend(self.admit(&pod).await.map(|container| (uid.clone(), container)));
                        false
                    }
                };
                if is_leaving && has_ended {
                    let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
                    self.tell(Method::DELETE, &pod, "", options).await;
                }
            }
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// Starts the pod, unless it must wait for a node, a Secret or a ConfigMap.
    async fn admit(&self, pod: &Json) -> Option<Container> {
        let (spec, container) = (&pod["spec"], &pod["spec"]["containers"][0]);
        assert!(items(&spec["containers"]).len() == 1 && spec["initContainers"].is_null());
        if spec["nodeName"].is_null() {
            if !self.is_cordoned.get() || role(pod) == "init" {
                let binding = json!({"metadata": {"name": name(pod)}, "target": {"name": "test"}});
                self.tell(Method::POST, pod, "/binding", binding).await;
            }
            return None;
        }
        let (mounts, address) = (self.mount(pod).await?, private_address());
        let mut environment = BTreeMap::new();
        for source in items(&container["envFrom"]) {
            environment.extend(self.data("secrets", &source["secretRef"]).await?);
        }
        for variable in items(&container["env"]) {
            let value = match text(&variable["value"]) {
                path if path.starts_with('/') => format!("{}{path}", mounts.path().display()),
                value => value.replace("0.0.0.0:", &format!("{address}:")),
            };
            environment.insert(text(&variable["name"]).to_owned(), value);
        }
        let policies = format!("/apis/networking.k8s.io/v1/namespaces/{}/networkpolicies", self.namespace);
        let had_egress =
            self.cluster.list(&policies).await.iter().map(|policy| &policy["spec"]).any(|policy| {
                selects(&policy["podSelector"]["matchLabels"], pod) && !items(&policy["egress"]).is_empty()
            });
        let mut command = Command::new(container["command"][0].as_str().map_or_else(binary, Into::into));
        command.args(items(&container["args"]).iter().map(text)).env_clear().envs(&environment);
        let process = Process::spawn(command.current_dir(&mounts));
        let mut runs = self.runs.borrow_mut();
        runs.push(Run { pod: pod.clone(), address, pid: process.id(), environment, had_egress, exit: None });
        let index = runs.len() - 1;
        Some(Container { index, process, is_ready: false, was_asked_to_stop: false, _mounts: mounts })
    }

    async fn data(&self, kind: &str, reference: &Json) -> Option<BTreeMap<String, String>> {
        let object = self.cluster.get(&self.path(&format!("{kind}/{}", text(&reference["name"])))).await?;
        let decode = |value: &str| match kind {
            "secrets" => String::from_utf8(BASE64_STANDARD.decode(value).unwrap()).unwrap(),
            _ => value.to_owned(),
        };
        Some(
            object["data"]
                .as_object()?
                .iter()
                .map(|(key, value)| (key.clone(), decode(text(value))))
                .collect(),
        )
    }

    async fn mount(&self, pod: &Json) -> Option<TempDir> {
        let root = TempDir::new().unwrap();
        for mount in items(&pod["spec"]["containers"][0]["volumeMounts"]) {
            let folder = root.path().join(text(&mount["mountPath"]).trim_start_matches('/'));
            std::fs::create_dir_all(&folder).unwrap();
            let volume = items(&pod["spec"]["volumes"]).iter().find(|volume| volume["name"] == mount["name"]);
            let sources = items(&volume.unwrap()["projected"]["sources"]);
            for (kind, source) in sources.iter().flat_map(|source| source.as_object().unwrap()) {
                for item in items(&source["items"]) {
                    let content = if kind == "downwardAPI" {
                        let annotation = text(&item["fieldRef"]["fieldPath"]).split('\'').nth(1).unwrap();
                        text(&pod["metadata"]["annotations"][annotation]).to_owned()
                    } else {
                        self.data(&format!("{}s", kind.to_lowercase()), source)
                            .await?
                            .get(text(&item["key"]))?
                            .clone()
                    };
                    std::fs::write(folder.join(text(&item["path"])), content).unwrap();
                }
            }
        }
        Some(root)
    }

    /// Probes or stops the container, and says whether it has ended.
    async fn tend(&self, pod: &Json, container: &mut Container, is_leaving: bool) -> bool {
        let run = self.runs.borrow()[container.index].clone();
        let report = async |phase: &str, is_ready: bool| {
            let ready = json!({"type": "Ready", "status": if is_ready { "True" } else { "False" }});
            self.tell(
                Method::PATCH,
                pod,
                "/status",
                json!({"status": {"phase": phase, "conditions": [ready]}}),
            )
            .await;
        };
        if run.exit.is_some() {
            return true;
        }
        if let Some(status) = container.process.exit() {
            let log = container.process.log();
            assert!(is_leaving || pod["spec"]["restartPolicy"] == "Never", "{} crashed:\n{log}", name(pod));
            self.runs.borrow_mut()[container.index].exit = Some((status, log));
            report(if status.success() { "Succeeded" } else { "Failed" }, false).await;
            return true;
        }
        if is_leaving {
            if !std::mem::replace(&mut container.was_asked_to_stop, true) {
                kill(Pid::from_raw(run.pid as i32), Signal::SIGTERM).unwrap();
            }
        } else if !container.is_ready
            && run.passes("livenessProbe").await
            && run.passes("readinessProbe").await
        {
            container.is_ready = true;
            report("Running", true).await;
        }
        false
    }
}
