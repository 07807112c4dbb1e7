# The binary is static, so it needs nothing beside it, in a pod or on any host.
FROM scratch
COPY kube-pbs /kube-pbs
ENTRYPOINT ["/kube-pbs"]
CMD ["idle"]
