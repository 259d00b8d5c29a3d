# `make test-deploy` checks this directory against real servers, which it installs under build/.
DEPLOY_TOOLS := build/deploy-tools
DEPLOY_PACKAGES := seaweedfs traefik kubernetes-helm kubernetes-server kubernetes-client etcd docker-compose
# With its own package lists, apt needs no root and changes nothing on the machine.
DEPLOY_APT := apt-get -qq -o Dir::State::Lists="$$PWD/lists" -o Dir::Cache="$$PWD/cache" -o APT::Sandbox::User=root

.PHONY: test-deploy
test-deploy: install $(DEPLOY_TOOLS)/conda.done $(DEPLOY_TOOLS)/debian.done
	$(PYTHON) -m pip install --quiet --constraint constraints.txt ray pyyaml
	PATH="$(CURDIR)/$(DEPLOY_TOOLS)/conda/bin:$(CURDIR)/$(DEPLOY_TOOLS)/debian/usr/bin:$$PATH" \
		$(PYTHON) -m pytest tests/deploy

$(DEPLOY_TOOLS)/conda.done: deploy/deploy.mk
	@command -v micromamba >/dev/null || { echo "make test-deploy needs micromamba on the PATH" >&2; exit 1; }
	rm -rf $(DEPLOY_TOOLS)/conda
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(DEPLOY_TOOLS)/conda" --channel conda-forge $(DEPLOY_PACKAGES)
	touch $@

# conda-forge's Prometheus comes without promtool. Debian's has it, in a package of its own since Debian 13.
$(DEPLOY_TOOLS)/debian.done: deploy/deploy.mk
	rm -rf $(DEPLOY_TOOLS)/debian
	mkdir -p $(DEPLOY_TOOLS)/debian/lists/partial $(DEPLOY_TOOLS)/debian/cache/archives/partial
	{ command -v prometheus && command -v promtool; } >/dev/null || { \
		cd $(DEPLOY_TOOLS)/debian && $(DEPLOY_APT) update && $(DEPLOY_APT) download prometheus && \
		{ $(DEPLOY_APT) download promtool 2>/dev/null || true; } && \
		for package in *.deb; do dpkg-deb --extract "$$package" . || exit 1; done && rm -r lists cache *.deb; }
	touch $@
