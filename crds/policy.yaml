# Creating a PbsJob is a shell on the hosts, and only this policy checks as whom. It must be applied
# with the definitions beside it: the operator starts no job that the policy has not seen.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: kube-pbs
  annotations: {helm.sh/resource-policy: keep}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [kube-pbs.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [pbsjobs, pbsjobs/status, pbsnodes/status, pbsqueues/status, pbsreservations/status, pbsservers/status]
      - apiGroups: [kube-pbs.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE]
        resources: [pbssessions]
  matchConditions:
    # The operator is exempt, except for the dry run with which it tests this policy.
    - name: not-the-operator
      expression: >-
        request.userInfo.username != 'system:serviceaccount:kube-pbs:kube-pbs-operator'
        || request.?dryRun.orValue(false)
  variables:
    - name: job
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: isStatus
      expression: "request.?subResource.orValue('') == 'status'"
    - name: isSession
      expression: "request.resource.resource == 'pbssessions'"
    - name: user
      expression: "variables.job.spec.?user.orValue('guest')"
    # The check names no namespace, so owning one grants nothing.
    - name: mayUse
      expression: >-
        authorizer.group('kube-pbs.io').resource('unixusers').name(variables.user).check('use').allowed()
    - name: isManager
      expression: "authorizer.group('kube-pbs.io').resource('pbsservers').name('pbs').check('manage').allowed()"
    - name: isCleanUp
      expression: >-
        request.userInfo.username in [
          'system:serviceaccount:kube-system:generic-garbage-collector',
          'system:serviceaccount:kube-system:namespace-controller',
          'system:kube-controller-manager']
    - name: notes
      expression: "variables.job.metadata.?annotations.orValue({})"
    - name: oldNotes
      expression: "request.operation == 'CREATE' ? {} : oldObject.metadata.?annotations.orValue({})"
  validations:
    - expression: "request.userInfo.username != 'system:serviceaccount:kube-pbs:kube-pbs-operator'"
      message: the policy is in force
    - expression: "!variables.isStatus"
      message: only the kube-pbs operator may write status
      reason: Forbidden
    - expression: >-
        variables.notes[?'kube-pbs.io/submission'] == variables.oldNotes[?'kube-pbs.io/submission']
      message: only the kube-pbs operator may give a job its number; remove the annotation kube-pbs.io/submission
      reason: Forbidden
    - expression: >-
        variables.notes[?'kube-pbs.io/vouch'] == variables.oldNotes[?'kube-pbs.io/vouch'] || variables.isManager
      message: only a manager may vouch for a job
      reason: Forbidden
    # An owner reference is a way to have a job deleted, so it counts as part of the spec.
    - expression: >-
        variables.isStatus || variables.isSession
        || request.operation == 'UPDATE' && object.spec == oldObject.spec
          && (object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences || variables.isCleanUp)
        || variables.mayUse
        || request.operation == 'DELETE' && (variables.isCleanUp || variables.isManager)
      messageExpression: >-
        request.userInfo.username + ' may not act as the Unix user ' + variables.user
        + '; that needs a ClusterRoleBinding that grants "use" on unixusers.kube-pbs.io named ' + variables.user
      reason: Forbidden
    # A session is proof of what it claims, so each claim is checked.
    - expression: >-
        !variables.isSession || request.operation == 'CREATE'
        && (!has(object.spec.user) || variables.user != '' && variables.mayUse)
        && (!has(object.spec.guestOf) || object.spec.guestOf != ''
          && authorizer.group('kube-pbs.io').resource('unixusers').name('guest').check('use').allowed()
          && authorizer.group('kube-pbs.io').resource('pbsjobs').namespace(object.spec.guestOf).check('create').allowed())
        && (object.spec.role != 'manager' || variables.isManager)
        && (object.spec.role != 'operator'
          || authorizer.group('kube-pbs.io').resource('pbsservers').name('pbs').check('operate').allowed())
      messageExpression: >-
        request.userInfo.username + ' may not act as ' + variables.user + ' in the role ' + object.spec.role
        + '; an administrator can grant that in the value "access" of the chart'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: kube-pbs
  annotations: {helm.sh/resource-policy: keep}
spec:
  policyName: kube-pbs
  validationActions: [Deny]
